//! Whatever arrives and leaves, and whatever the device and the drafter, each request gets its own replies.

use proptest::prelude::*;

use super::*;

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "a case has a few dozen")]
enum Incident {
    /// With its place among the [`models`].
    Arrive(Request, usize),
    Cancel(prop::sample::Index),
    Steps(usize),
}

fn events() -> impl Strategy<Value = Vec<Incident>> {
    // Long runs of few tokens, so that prompts often start alike, and part within a block or at its end.
    let prompts = prop::collection::vec((1..3u32, prop::sample::select(&[1, 16, 32, 32][..])), 1..5);
    let arrival = (prompts, 1..=5usize, 0..66usize, prop::bool::weighted(0.2), 0..4usize, 0..2u8).prop_map(
        |(runs, candidates, max_tokens, score_prompt, model, penalty)| {
            let prompt = runs.into_iter().flat_map(|(token, length)| vec![token; length]).collect();
            let sampling = Sampling { presence_penalty: penalty.into(), ..Sampling::default() };
            Incident::Arrive(Request { score_prompt, sampling, ..request(prompt, candidates, max_tokens) }, model)
        },
    );
    let event = prop_oneof![3 => arrival, 1 => any::<prop::sample::Index>().prop_map(Incident::Cancel), 3 => (1..20usize).prop_map(Incident::Steps)];
    prop::collection::vec(event, 1..40)
}

proptest! {
    #[test]
    fn random_arrivals_and_cancellations_leak_no_block_and_mix_no_replies(
        events in events(),
        runs_ahead: bool,
        host_blocks in prop::sample::select(&[0, 1, 3, 40][..]),
        spare_rows in prop::sample::select(&[1, 8, 32][..]),
        drafts in prop::option::of((prop::sample::select(&[0.0, 0.4, 1.0][..]), 0..6u8)),
    ) {
        let model = Hasher { costs: flat_up_to(spare_rows), ..Hasher::with_slots(2) };
        let mut model: Box<dyn ModelRunner> = if runs_ahead { Box::new(Queueing { model, ..Queueing::default() }) } else { Box::new(model) };
        let models = models(3);
        let drafter = drafts.map(|(error_rate, depth)| drafter(error_rate, depth));
        let mut scheduler = Scheduler::new(&mut *model, drafter, letters(), Limits { host_blocks, ..LIMITS }).unwrap();
        let mut clients = Vec::new();
        for event in events {
            match event {
                Incident::Arrive(request, salt) => {
                    request.validate(&LIMITS, VOCABULARY as usize).unwrap();
                    let (sender, answer) = mpsc::channel();
                    let (job, ticket) = Job::new(Request { fine_tune: models[salt].clone(), ..request.clone() }, answer_to(sender));
                    scheduler.enqueue(job);
                    clients.push((request, salt, ticket, answer));
                }
                Incident::Cancel(index) if !clients.is_empty() => drop(clients.remove(index.index(clients.len()))),
                Incident::Cancel(_) => {}
                Incident::Steps(count) => (0..count).for_each(|_| scheduler.advance(&mut *model).unwrap()),
            }
        }
        while !scheduler.is_idle() {
            scheduler.advance(&mut *model).unwrap();
        }

        prop_assert_eq!(scheduler.blocks.available(), LIMITS.kv_blocks);
        prop_assert_eq!(HashSet::<_>::from_iter(scheduler.blocks.take(LIMITS.kv_blocks)).len(), LIMITS.kv_blocks);
        prop_assert!(models.iter().flatten().all(|model| model.running_requests() + model.waiting_requests() == 0));
        for (request, salt, _ticket, answer) in clients {
            let completion = answer.try_recv().unwrap().unwrap();
            let replies: Vec<_> = completion.replies.into_iter().map(|reply| reply.scores.tokens).collect();
            prop_assert_eq!(replies, (0..request.candidates).map(|index| salted_reply(&request, salt, index)).collect::<Vec<_>>());
            prop_assert_eq!(&completion.prompt_scores.tokens[..], if request.score_prompt { &request.prompt[1..] } else { &[] });
        }
    }
}
