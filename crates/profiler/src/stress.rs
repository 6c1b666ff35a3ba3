//! The stress check: a few requests in a row, each of which must be answered in time.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::level::percentile;
use crate::{Endpoint, Error};

const PERCENTILES: [u8; 12] = [5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99];
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct StressOptions {
    pub requests: usize,
    pub timeout: Duration,
    /// A round with an unhealthy request is followed by another, up to this many in all.
    pub rounds: usize,
}

/// The last round. Times are in seconds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stress {
    pub passed: bool,
    rounds: usize,
    requests: Vec<Outcome>,
    percentiles: BTreeMap<String, f64>,
    mean: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Outcome {
    healthy: bool,
    seconds: f64,
    error: Option<String>,
}

impl Endpoint {
    /// The `/chat` bodies take turns.
    pub async fn stress(&self, bodies: &[Value], options: StressOptions) -> Stress {
        let (mut bodies, mut rounds) = (bodies.iter().cycle(), 1);
        loop {
            let mut requests = Vec::new();
            for body in bodies.by_ref().take(options.requests) {
                let start = Instant::now();
                let error =
                    self.chat::<crate::BestReply>(body, options.timeout).await.err().map(|error| error.to_string());
                requests.push(Outcome { healthy: error.is_none(), seconds: start.elapsed().as_secs_f64(), error });
            }
            let stress = Stress::of(rounds, requests);
            match stress.check() {
                Err(error) if rounds < options.rounds => tracing::warn!("{error}. Trying again"),
                _ => return stress,
            }
            tokio::time::sleep(PAUSE).await;
            rounds += 1;
        }
    }
}

impl Stress {
    fn of(rounds: usize, requests: Vec<Outcome>) -> Self {
        let mut times: Vec<_> = requests.iter().map(|request| request.seconds).collect();
        times.sort_by(f64::total_cmp);
        Self {
            passed: requests.iter().all(|request| request.healthy),
            rounds,
            percentiles: PERCENTILES
                .map(|rank| (format!("p{rank:02}"), percentile(&times, f64::from(rank) / 100.0)))
                .into(),
            mean: times.iter().sum::<f64>() / times.len() as f64,
            requests,
        }
    }

    pub fn check(&self) -> Result<(), Error> {
        let first = self.requests.iter().find_map(|request| request.error.as_ref());
        first.map_or(Ok(()), |first| Err(Error::Unhealthy(format!("{}. The first failure: {first}", self.verdict()))))
    }

    pub fn verdict(&self) -> String {
        let healthy = self.requests.iter().filter(|request| request.healthy).count();
        format!("{healthy} of {} healthy in round {}, mean {:.3} s", self.requests.len(), self.rounds, self.mean)
    }
}

impl fmt::Display for Stress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for Outcome { seconds, error, .. } in &self.requests {
            match error {
                None => writeln!(f, "healthy   {seconds:7.3} s")?,
                Some(error) => writeln!(f, "unhealthy {seconds:7.3} s  {error}")?,
            }
        }
        writeln!(f)?;
        self.percentiles.iter().try_for_each(|(rank, seconds)| writeln!(f, "{rank:9} {seconds:7.3} s"))?;
        write!(f, "\n{}", self.verdict())
    }
}
