//! Every change of a record's state. Each is applied to the newest record, in one update of the store.

use super::{Lease, LoraCapacity, Placement, Record, Rollback, Stage, Status};
use crate::error::{Result, cannot, fail};

impl Record {
    /// A command begins to run the submission on servers of its own: on a cluster, or without a placement locally.
    ///
    /// `is_applied` says that the cluster has the very objects already. Otherwise a live service gets the `rollback`.
    pub(crate) fn restart(
        &mut self,
        placement: Option<&Placement>,
        is_applied: bool,
        rollback: Option<&Rollback>,
    ) -> Result<()> {
        let id = &self.submission_id;
        let place = |at: &Placement| (at.target, at.server.clone(), at.namespace.clone());
        let moves = self.placement.as_ref().map(place) != placement.map(place);
        if let Some(old) = self.placement.as_ref().filter(|_| moves) {
            return fail(format!("{id} is already at {}. Tear it down first, or choose another --id", old.url));
        }
        if let Some(lease) = self.servers.first() {
            if placement.is_some() {
                return fail(format!("{id} is already at {lease}. Deactivate it first, or choose another --id"));
            }
            if self.state != Status::Deployed {
                return fail(format!("the server of {id} at {lease} is stopping. Try again once it has"));
            }
        }
        if self.state == Status::Deployed && !is_applied {
            self.rollback = rollback.cloned();
        }
        if self.state == Status::Torndown {
            self.seconds.retain(|&stage, _| stage <= Stage::Upload);
        }
        // What was served locally is not live on a cluster.
        if self.state != Status::Deployed || moves {
            self.state = Status::Pending;
        }
        if !is_applied {
            self.seconds.retain(|stage, _| !(Stage::Template..=Stage::Stress).contains(stage));
        }
        // Other pods may have other hardware.
        if self.placement.as_ref().map(|at| &at.revision) != placement.map(|at| &at.revision) {
            self.seconds.remove(&Stage::Profile);
            self.profile = None;
        }
        self.placement = placement.cloned();
        self.failure = None;
        Ok(())
    }

    /// A Helm release has been found to serve as `found` says. `is_new` says that the store had no record of this id.
    pub(crate) fn register(&mut self, found: &Self, is_new: bool) -> Result<()> {
        let id = &self.submission_id;
        if !is_new && !self.registered {
            return fail(format!("{id} is the id of a submission in this store. Give the release another name"));
        }
        if self.state == Status::Deployed && self.weights != found.weights {
            self.check_has_no_fine_tunes().map_err(cannot("take the release's new weights"))?;
        }
        self.set_capacity(found.capacity)?;
        self.registered = true;
        self.state = Status::Deployed;
        self.submission = found.submission.clone();
        self.placement = found.placement.clone();
        self.failure = None;
        Ok(())
    }

    /// A command begins to run a fine-tune.
    pub(crate) fn restart_on_base(&mut self) {
        if self.state == Status::Torndown {
            self.seconds.retain(|&stage, _| stage <= Stage::Upload);
            self.profile = None;
        }
        if self.state != Status::Deployed {
            self.state = Status::Pending;
            self.seconds.retain(|stage, _| !(Stage::Deploy..=Stage::Stress).contains(stage));
        }
        self.failure = None;
    }

    /// The command's stages have all passed. A local submission is live only while it has a [lease](Self::enrol).
    pub(crate) fn finish(&mut self) {
        if self.state == Status::Pending {
            self.state = if self.outlives_command() { Status::Deployed } else { Status::Inactive };
        }
        self.rollback = None;
    }

    /// A stage has passed. Without `seconds` it has not, and a rerun repeats it.
    pub(crate) fn end_stage(&mut self, stage: Stage, seconds: Option<f64>) {
        self.seconds.remove(&stage);
        self.seconds.extend(seconds.map(|seconds| (stage, seconds)));
    }

    /// A stage has failed. A service that is live or protected stays.
    pub(crate) fn fail(&mut self, failure: &str) {
        self.failure = Some(failure.into());
        let stays = match self.state {
            Status::Pending => self.outlives_command() && self.protected,
            Status::Deployed => self.outlives_command(),
            _ => true,
        };
        if !stays && self.servers.is_empty() {
            self.halt(Status::Failed);
        }
    }

    /// An update has been taken back.
    pub(crate) fn revert(&mut self, failure: &str) {
        let Some(rollback) = self.rollback.take() else { return };
        self.placement = Some(rollback.placement);
        self.seconds = rollback.seconds;
        self.stress = rollback.stress;
        self.profile = rollback.profile;
        self.capacity = rollback.capacity;
        self.failure = Some(format!("an update was rolled back, as {failure}"));
    }

    /// A local server is ready.
    pub(crate) fn enrol(&mut self, lease: Lease) {
        self.state = Status::Deployed;
        self.failure = None;
        self.servers.push(lease);
    }

    /// Forgets the local servers that ended without a word.
    pub(crate) fn expire_leases(&mut self) {
        self.drop_leases(|lease| !lease.is_held(), Status::Inactive);
    }

    /// Local servers have ended. The submission gets `state` if that leaves it without a server.
    pub(crate) fn drop_leases(&mut self, is_over: impl Fn(&Lease) -> bool, state: Status) {
        let was_served = !self.servers.is_empty();
        self.servers.retain(|lease| !is_over(lease));
        if was_served && self.servers.is_empty() && self.state == Status::Deployed && self.placement.is_none() {
            self.state = state;
        }
    }

    pub(crate) fn protect(&mut self, protected: bool) -> Result<()> {
        if protected && matches!(self.state, Status::Torndown | Status::Failed) {
            return fail(format!("{} is {}, so there is nothing to protect", self.submission_id, self.state));
        }
        self.protected = protected;
        Ok(())
    }

    /// The user has asked for `state`: inactive, or torn down.
    pub(crate) fn stop(&mut self, state: Status) -> Result<()> {
        let id = &self.submission_id;
        if state == Status::Inactive && !matches!(self.state, Status::Deployed | Status::Inactive) {
            return fail(format!("{id} is {}, and only what is deployed can be deactivated", self.state));
        }
        if state == Status::Inactive {
            self.check_is_not_helms()?;
        }
        if self.protected {
            return fail(format!("{id} is protected. `mkml protect --off {id}` lifts that"));
        }
        // With several versions, only the store can tell whether another carries on.
        if self.state != state && self.home.is_none() && self.heirs.is_empty() {
            self.check_has_no_fine_tunes()?;
        }
        self.halt(state);
        Ok(())
    }

    /// A [stop](Self::stop) could not be carried out, so the service may still run, and be billed.
    pub(crate) fn undo_stop(&mut self, earlier: Status, failure: &str) {
        self.state = earlier;
        self.failure = Some(failure.into());
    }

    /// Marks weights that no stage of this run made as in use. The mark is the stage's time.
    pub(crate) fn hold_weights(&mut self) {
        self.seconds.entry(Stage::Quantize).or_insert(0.0);
    }

    pub(crate) fn release_weights(&mut self) {
        self.weights = None;
        self.seconds.retain(|&stage, _| stage > Stage::Upload);
    }

    /// Refuses a capacity that may not hold the fine-tunes that it has.
    pub(crate) fn set_capacity(&mut self, capacity: Option<LoraCapacity>) -> Result<()> {
        let rank = |capacity: Option<LoraCapacity>| capacity.map_or(0, |capacity| capacity.max_lora_rank);
        if rank(capacity) < rank(self.capacity) {
            let change = if capacity.is_some() { "lower --max-lora-rank" } else { "set --max-loras to 0" };
            self.check_has_no_fine_tunes().map_err(cannot(change))?;
        }
        self.capacity = capacity;
        Ok(())
    }

    fn outlives_command(&self) -> bool {
        self.placement.is_some() || self.is_fine_tune()
    }

    /// Nothing of the submission runs any longer, so a rerun starts it and checks it again.
    fn halt(&mut self, state: Status) {
        self.state = state;
        self.rollback = None;
        self.seconds.remove(&Stage::Ready);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::Status::{Deployed, Failed, Inactive, Pending, Torndown};
    use super::*;

    const STATES: [Status; 5] = [Pending, Deployed, Inactive, Torndown, Failed];

    type Change = fn(&mut Record) -> Result<()>;

    /// With every stage finished. `traits` may have `cluster`, `fine-tune`, `protected`, `served`, `base` and `helm`.
    fn record(state: Status, traits: &str) -> Record {
        let given = |name: &str, value| if traits.contains(name) { value } else { json!(null) };
        let placement = json!({ "target": "kubernetes", "server": "s", "namespace": "n", "url": "u", "revision": "r" });
        let mut record: Record = serde_json::from_value(json!({
            "format_version": 2, "submission_id": "m", "state": state, "protected": traits.contains("protected"),
            "submission": {}, "seconds": { "quantize": 1, "eval": 1, "deploy": 1, "ready": 1, "stress": 1 },
            "placement": given("cluster", placement), "onto": given("fine-tune", json!({ "base": "b", "name": "m" })),
        }))
        .unwrap();
        record.registered = traits.contains("helm");
        record.servers.extend(traits.contains("served").then(lease));
        record.fine_tunes.extend(traits.contains("base").then(|| ("a".into(), "a".into())));
        record
    }

    fn lease() -> Lease {
        Lease::new("url".into(), "absent".into())
    }

    fn infallibly(record: &mut Record, change: impl Fn(&mut Record)) -> Result<()> {
        change(record);
        Ok(())
    }

    #[test]
    fn each_transition_leads_from_each_state_where_the_table_says() {
        let restart: Change = |record| record.restart(record.placement.clone().as_ref(), true, None);
        let move_here: Change = |record| record.restart(None, true, None);
        let restart_on_base: Change = |record| infallibly(record, Record::restart_on_base);
        let finish: Change = |record| infallibly(record, Record::finish);
        let fail: Change = |record| infallibly(record, |record| record.fail("why"));
        let enrol: Change = |record| infallibly(record, |record| record.enrol(lease()));
        let lose_server: Change = |record| infallibly(record, |record| record.drop_leases(|_| true, Failed));
        let deactivate: Change = |record| record.stop(Inactive);
        let tear_down: Change = |record| record.stop(Torndown);
        let protect: Change = |record| record.protect(true);
        let register: Change = |record| record.register(&record.clone(), false);
        // From Pending, Deployed, Inactive, Torndown and Failed, by initials. A dash is a refusal.
        let table = [
            (restart, "cluster", "PDPPP"),
            (restart, "served", "-D---"),
            (move_here, "", "PDPPP"),
            (move_here, "cluster", "-----"),
            (restart_on_base, "fine-tune", "PDPPP"),
            (finish, "", "IDITF"),
            (finish, "cluster", "DDITF"),
            (finish, "fine-tune", "DDITF"),
            (fail, "", "FFITF"),
            (fail, "protected", "FFITF"),
            (fail, "served", "PDITF"),
            (fail, "cluster", "FDITF"),
            (fail, "fine-tune", "FDITF"),
            (fail, "protected cluster", "PDITF"),
            (fail, "protected fine-tune", "PDITF"),
            (enrol, "", "DDDDD"),
            (lose_server, "served", "PFITF"),
            (lose_server, "", "PDITF"),
            (deactivate, "", "-II--"),
            (deactivate, "protected", "-----"),
            (deactivate, "base", "--I--"),
            (tear_down, "", "TTTTT"),
            (tear_down, "protected", "-----"),
            (tear_down, "base", "---T-"),
            (protect, "", "PDI--"),
            (register, "helm cluster", "DDDDD"),
            (register, "cluster", "-----"),
            (deactivate, "helm cluster", "-----"),
            (tear_down, "helm cluster", "TTTTT"),
        ];
        for (row, (change, traits, expected)) in table.into_iter().enumerate() {
            let outcome = |state| {
                let mut record = record(state, traits);
                change(&mut record).map_or("-".into(), |()| format!("{:?}", record.state)[..1].to_owned())
            };
            assert_eq!(STATES.map(outcome).concat(), expected, "row {row}, {traits}");
        }
    }

    #[test]
    fn a_restart_forgets_the_stages_that_no_longer_hold() {
        use Stage::{Deploy, Eval, Quantize, Ready, Stress};
        for (state, is_applied, kept) in [
            (Deployed, true, &[Quantize, Eval, Deploy, Ready, Stress][..]),
            (Deployed, false, &[Quantize, Eval]),
            (Torndown, true, &[Quantize]),
        ] {
            let mut record = record(state, "cluster");
            record.restart(record.placement.clone().as_ref(), is_applied, None).unwrap();
            assert!(record.seconds.keys().eq(kept), "{state} {is_applied}: {:?}", record.seconds);
        }
    }
}
