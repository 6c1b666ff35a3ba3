//! A stand-in model, whose next token is a hash of what its block tables lead to.

use super::*;

pub fn next_token(history: impl Iterator<Item = u32>, noise: Noise) -> u32 {
    (history.fold(noise.uniform(0).to_bits(), |hash, token| hash.wrapping_mul(31).wrapping_add(token)) >> 3)
        % VOCABULARY
}

#[derive(Default)]
pub struct Hasher {
    pub slots: Vec<u32>,
    pub samples: Vec<Sample>,
    /// If set, each step waits for word from here, and fails on `false`.
    pub gate: Option<(mpsc::Sender<()>, mpsc::Receiver<bool>)>,
    pub adapters: SlowSlots,
    pub host_slots: Vec<[u32; BLOCK_TOKENS]>,
    /// They happen at the third poll, so a step that does not wait for them sees the wrong keys.
    pub copies: Vec<BlockCopy>,
    pub polls: usize,
    pub rows: usize,
    /// The prompts' rows in each step.
    pub prompt_rows: Vec<usize>,
    pub costs: StepCosts,
    /// As a drafter, the share of its draws that it gets wrong on purpose.
    pub error_rate: f32,
}

impl HostKv for Hasher {
    fn begin(&mut self, copies: Vec<BlockCopy>) -> Result<()> {
        assert!(self.copies.is_empty() && !self.adapters.is_mid_step);
        (self.copies, self.polls) = (copies, 0);
        Ok(())
    }

    fn is_done(&mut self) -> Result<bool> {
        self.polls += 1;
        if self.polls == 3 {
            self.wait()?;
        }
        Ok(self.copies.is_empty())
    }

    fn wait(&mut self) -> Result<()> {
        let pool = self.slots.as_chunks_mut().0;
        for copy in self.copies.drain(..) {
            match copy {
                BlockCopy::ToHost { block: BlockId(block), slot } => self.host_slots[slot] = pool[block as usize],
                BlockCopy::ToDevice { slot, block: BlockId(block) } => pool[block as usize] = self.host_slots[slot],
            }
        }
        Ok(())
    }
}

/// A load takes three polls. An adapter stands for its rank, which salts the keys that its rows store.
#[derive(Default)]
pub struct SlowSlots {
    /// Each slot's salt, and the polls until it is loaded.
    pub slots: Vec<(u32, usize)>,
    pub loads: Vec<u32>,
    is_mid_step: bool,
}

impl SlowSlots {
    fn salted(&self, step: &Step, row: usize, token: u32) -> u32 {
        assert!(step.adapters.is_sorted_by(|a, b| a.rows.end <= b.rows.start));
        let run = step.adapters.iter().find(|run| run.rows.range().contains(&row));
        let (salt, polls) = run.map_or((0, 0), |run| self.slots[run.slot as usize]);
        assert_eq!(polls, 0, "the slot is still loading");
        token + VOCABULARY * salt
    }
}

impl AdapterSlots for SlowSlots {
    fn count(&self) -> usize {
        self.slots.len()
    }

    fn begin_load(&mut self, slot: usize, adapter: &Arc<Adapter>) -> Result<()> {
        assert!(!self.is_mid_step && self.slots[slot].1 == 0);
        self.slots[slot] = (adapter.max_rank() as u32, 3);
        self.loads.push(adapter.max_rank() as u32);
        Ok(())
    }

    fn is_loaded(&mut self, slot: usize) -> Result<bool> {
        self.slots[slot].1 -= 1;
        Ok(self.slots[slot].1 == 0)
    }
}

/// The base, and then fine-tunes whose salts are their places.
pub fn models(fine_tunes: usize) -> Vec<Option<Arc<FineTune>>> {
    let mut shape = mkml_model::selftest::adapter_model().shape().clone();
    (shape.layers, shape.hidden, shape.intermediate) = (1, 64, 64);
    let fine_tune = |rank| {
        let lora = mkml_model::random::lora(&mut fastrand::Rng::with_seed(0), &shape, |_| rank, 1.0);
        Some(FineTune::new(Adapter::new(&lora, &shape, |_, _| Ok(vec![1.0; shape.hidden])).unwrap()).into())
    };
    [None].into_iter().chain((1..=fine_tunes).map(fine_tune)).collect()
}

impl Hasher {
    pub fn with_slots(count: usize) -> Self {
        Self { adapters: SlowSlots { slots: vec![(0, 0); count], ..SlowSlots::default() }, ..Self::default() }
    }
}

impl ModelRunner for Hasher {
    fn allocate_kv(&mut self, blocks: usize) -> Result<()> {
        self.slots = vec![0; blocks * BLOCK_TOKENS];
        Ok(())
    }

    fn run(&mut self, step: &Step) -> Result<&[Sample]> {
        if let Some((entered, verdicts)) = &self.gate
            && (entered.send(()).is_err() || verdicts.recv() != Ok(true))
        {
            return Err(Error::Device("on fire".into()));
        }
        self.rows += step.rows.len();
        let prompts = step.groups.iter().filter(|group| !step.is_decode(group));
        self.prompt_rows.push(prompts.map(|group| group.rows.range().len()).sum());
        let capacity = LIMITS.capacity();
        assert!(step.rows.len() <= capacity.rows && step.outputs.len().max(step.draws.len()) <= capacity.outputs);
        assert!(step.outputs.is_sorted_by(|a, b| a < b));
        for (index, row) in step.rows.iter().enumerate() {
            self.slots[row.slot as usize] = self.adapters.salted(step, index, row.token);
        }
        let stored = |table: Span, at: usize| {
            self.slots[step.blocks[table.range()][at / BLOCK_TOKENS].0 as usize * BLOCK_TOKENS + at % BLOCK_TOKENS]
        };
        let sample = |draw: &SampleParams| {
            let index = step.outputs[draw.output as usize] as usize;
            let group = step.groups.iter().find(|group| group.rows.range().contains(&index)).unwrap();
            let [prompt, tail] = group.visible(&step.rows[index], None);
            let replied = tail.len();
            let history =
                prompt.map(|at| stored(group.prompt, at)).chain(tail.map(|at| stored(step.rows[index].tail, at)));
            let token = if draw.forced == SampleParams::FREE { next_token(history, draw.noise) } else { draw.forced };
            // A reply that penalties count is the one that the row has stored.
            let reply = step.penalized_by(draw)[1].iter().copied();
            let stored_reply = (0..reply.len()).map(|at| stored(step.rows[index].tail, at) % VOCABULARY);
            assert!(reply.eq(stored_reply) && [0, replied].contains(&draw.penalties.reply.range().len()));
            let token = token + u32::from(draw.noise.uniform(1) < self.error_rate);
            Sample { chosen: TokenLogprob { token, logprob: -1.0 }, ..Sample::zeroed() }
        };
        self.samples = step.draws.iter().map(sample).collect();
        Ok(&self.samples)
    }

    fn logits(&mut self, _: &Step) -> Result<Vec<Vec<f32>>> {
        unreachable!("the engine leaves logits on the device")
    }

    fn step_costs(&self) -> StepCosts {
        self.costs.clone()
    }

    fn adapter_slots(&mut self) -> Option<&mut dyn AdapterSlots> {
        Some(&mut self.adapters)
    }

    fn allocate_host_kv(&mut self, slots: usize) -> Result<()> {
        self.host_slots = vec![[0; BLOCK_TOKENS]; slots];
        Ok(())
    }

    fn host_kv(&mut self) -> Option<&mut dyn HostKv> {
        Some(self)
    }
}

/// A device that runs ahead.
#[derive(Default)]
pub struct Queueing {
    pub model: Hasher,
    pub uncollected: VecDeque<Vec<Sample>>,
    pub collected: Vec<Sample>,
    pub steps_ahead: usize,
}

impl ModelRunner for Queueing {
    fn allocate_kv(&mut self, blocks: usize) -> Result<()> {
        self.model.allocate_kv(blocks)
    }

    fn run(&mut self, _: &Step) -> Result<&[Sample]> {
        unreachable!("the engine uses the queue")
    }

    fn logits(&mut self, step: &Step) -> Result<Vec<Vec<f32>>> {
        self.model.logits(step)
    }

    fn step_costs(&self) -> StepCosts {
        self.model.step_costs()
    }

    fn queue(&mut self) -> Option<&mut dyn StepQueue> {
        Some(self)
    }

    fn adapter_slots(&mut self) -> Option<&mut dyn AdapterSlots> {
        self.model.adapters.is_mid_step = !self.uncollected.is_empty();
        self.model.adapter_slots()
    }

    fn allocate_host_kv(&mut self, slots: usize) -> Result<()> {
        self.model.allocate_host_kv(slots)
    }

    fn host_kv(&mut self) -> Option<&mut dyn HostKv> {
        self.model.host_kv()
    }
}

impl StepQueue for Queueing {
    fn submit(&mut self, step: &Step) -> Result<()> {
        assert!(self.uncollected.len() < 2);
        self.steps_ahead += self.uncollected.len();
        let mut step = step.clone();
        let tokens = step.rows.iter_mut().map(|row| &mut row.token).chain(&mut step.penalized);
        for token in tokens.filter(|token| **token & Row::DRAWN != 0) {
            *token = self.uncollected[0][(*token ^ Row::DRAWN) as usize].chosen.token;
        }
        self.uncollected.push_back(self.model.run(&step)?.into());
        Ok(())
    }

    fn collect(&mut self) -> Result<&[Sample]> {
        self.collected = self.uncollected.pop_front().unwrap();
        Ok(&self.collected)
    }
}

/// A step takes a second, or longer in proportion if it has more rows than this.
pub fn flat_up_to(rows: usize) -> StepCosts {
    StepCosts::measure(LIMITS.capacity(), |step| Ok(step.rows.len().max(rows) as f32 / rows as f32)).unwrap()
}

/// A drafter that costs next to nothing, and is the base but for its errors. Those include an id that the base lacks.
pub fn drafter(error_rate: f32, depth: u8) -> Drafter {
    let costs = StepCosts::measure(LIMITS.capacity(), |step| Ok(0.01 + 0.004 * step.rows.len() as f32)).unwrap();
    let runner = Box::new(Hasher { error_rate, costs, ..Hasher::default() });
    Drafter { runner, vocabulary_size: VOCABULARY as usize + 1, depth: depth.try_into().ok(), forced_acceptance: None }
}
