//! A record, as `mkml status` shows it.

use std::fmt;

use k8s_openapi::jiff::Timestamp;
use mkml_eval::Quality;
use mkml_profiler::{Report, Stress};

use super::{Onto, Record, Shared, Stage, describe_shares};

/// `--json` has the earlier ones.
const SHOWN_PROMOTIONS: usize = 5;
use crate::safety::SafetySummary;

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "id         {}\nmodel      {}\nstatus     {}", self.submission_id, self.repo(), self.status())?;
        if self.protected {
            write!(f, ", and {}", self.shown_state())?;
        }
        if let Some(Onto { base, name }) = &self.onto {
            if self.awaits_base() {
                write!(f, ", until its base runs again")?;
            }
            write!(f, "\nonto       {base}, under the name {name}")?;
            if self.awaits_gate {
                write!(f, ", and in no battle or blend until it passes the gate")?;
            }
        }
        self.capacity.iter().try_for_each(|capacity| write!(f, "\ntakes      {capacity}"))?;
        for (name, id) in &self.fine_tunes {
            write!(f, "\nfine-tune  {id}, under the name {name}")?;
        }
        for (name, history) in self.histories() {
            write!(f, "\nname       {name} points at {}", describe_shares(self.promotions.shares(name)))?;
            for promotion in history.iter().rev().take(SHOWN_PROMOTIONS) {
                let time = Timestamp::from_second(promotion.time as i64).unwrap_or_default();
                let undone = if promotion.undone.is_some() { ", rolled back" } else { "" };
                write!(f, "\n           {time}  {}{undone}", describe_shares(Some(&promotion.shares)))?;
            }
        }
        for (role, pin) in &self.sources {
            write!(f, "\nmade from  {} at {:.12}, as its {}", pin.name, pin.version(), role.noun())?;
        }
        match &self.weights {
            Some(Shared::Of(owner)) => write!(f, "\nweights    shared with {owner}")?,
            Some(Shared::At(location)) => write!(f, "\nweights    {location}")?,
            None => self.lent_to.iter().try_for_each(|user| write!(f, "\nweights    shared with {user}"))?,
        }
        let host = self.addressed();
        host.placement.iter().try_for_each(|placement| write!(f, "\naddress    {}", placement.url))?;
        if self.registered {
            write!(f, "\nrun by     Helm")?;
        }
        host.servers.iter().try_for_each(|lease| write!(f, "\naddress    {lease}"))?;
        for (stage, seconds) in &self.seconds {
            let result = match stage {
                Stage::Eval => self.quality().map(|quality| quality.figures.verdict()),
                Stage::Stress => self.stress.as_ref().map(Stress::verdict),
                Stage::Profile => self.profile.as_ref().map(Report::verdict),
                Stage::Score => self.safety.as_ref().map(SafetySummary::to_string),
                _ => None,
            };
            write!(f, "\n{stage:9} {seconds:7.1} s")?;
            result.iter().try_for_each(|result| write!(f, "  {result}"))?;
        }
        if let Some(Quality { samples, warnings, .. }) = self.quality() {
            samples.iter().try_for_each(|sample| write!(f, "\nsample     {sample}"))?;
            warnings.iter().try_for_each(|warning| write!(f, "\nwarning    {warning}"))?;
        }
        self.failure.iter().try_for_each(|failure| write!(f, "\nfailure    {failure}"))
    }
}
