//! Tells an image that will never come from a registry's hiccup. The kubelet reports both as `ImagePullBackOff`.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::status::{containers, waiting, waiting_reason};

/// The kubelet tries again after 10, 30 and 70 s.
const TIMEOUT: Duration = Duration::from_secs(90);
const BACK_OFF: &str = "ImagePullBackOff";
const REASONS: [&str; 3] = ["ErrImagePull", BACK_OFF, "RegistryUnavailable"];
/// A pod's status has no code for these, only the words of containerd, CRI-O or the registry.
const MISSING_OR_DENIED: [&str; 7] =
    ["not found", "manifest unknown", "name unknown", "denied", "unauthorized", "forbidden", "no basic auth"];

/// The run of failed pulls that is under way, if one is.
#[derive(Default)]
pub(super) struct Pulls {
    since: Option<Instant>,
    /// Older kubelets leave it out while they back off.
    cause: Option<String>,
}

impl Pulls {
    /// Why there is no point in waiting any longer.
    pub fn failure(&mut self, pods: &[Pod], now: Instant) -> Option<String> {
        let mut all = pods.iter().flat_map(|pod| containers(pod).map(move |container| (pod, container)));
        let failing = all.find_map(|(pod, container)| {
            let state = waiting(container)?;
            REASONS.contains(&state.reason.as_deref()?).then_some((pod, &container.image, state))
        });
        let Some((pod, image, state)) = failing else {
            *self = Self::default();
            return None;
        };
        let newest = waiting_reason(state);
        // The image's own name is no part of the verdict.
        let words = newest.split_whitespace().filter(|word| !word.contains('/') && !word.contains(image));
        let words = words.collect::<Vec<_>>().join(" ").to_lowercase();
        if MISSING_OR_DENIED.iter().any(|verdict| words.contains(verdict)) {
            return Some(format!("pod {}: {newest}", pod.name_any()));
        }
        if state.reason.as_deref() != Some(BACK_OFF) || self.cause.is_none() {
            self.cause = Some(newest);
        }
        if now - *self.since.get_or_insert(now) < TIMEOUT {
            return None;
        }
        Some(format!(
            "pod {}: no pull has worked for {} s. {}",
            pod.name_any(),
            TIMEOUT.as_secs(),
            self.cause.as_ref()?
        ))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn waiting(reason: &str, message: &str) -> [Pod; 1] {
        let container =
            json!({ "image": "denied:1", "state": { "waiting": { "reason": reason, "message": message } } });
        let pod = json!({ "metadata": { "name": "p" }, "status": { "containerStatuses": [container] } });
        [serde_json::from_value(pod).unwrap()]
    }

    #[test]
    fn a_missing_or_denied_image_fails_at_once() {
        for message in [
            r#"rpc error: code = NotFound desc = failed to resolve reference "a.test/b:1": a.test/b:1: not found"#,
            "pull access denied, repository does not exist or may require authorization",
            "unexpected status code [manifests 1]: 401 Unauthorized",
            "Error reading manifest 1 in a.test/b: manifest unknown: manifest unknown",
        ] {
            let failure = Pulls::default().failure(&waiting("ErrImagePull", message), Instant::now());
            assert!(failure.is_some_and(|failure| failure.contains(message)), "{message}");
        }
    }

    #[test]
    fn another_failure_is_ridden_out_for_a_while_and_then_named() {
        let start = Instant::now();
        let mut pulls = Pulls::default();
        let mut at = |seconds, pods: &[Pod]| pulls.failure(pods, start + Duration::from_secs(seconds));
        let timeout = waiting("ErrImagePull", r#"failed to pull "a.test/denied:1": i/o timeout"#);
        let back_off = waiting(BACK_OFF, r#"Back-off pulling image "denied:1""#);
        assert_eq!(at(0, &timeout), None);
        assert_eq!(at(80, &back_off), None);
        assert_eq!(at(85, &waiting("ContainerCreating", "")), None);
        assert_eq!(at(100, &timeout), None);
        assert!(at(191, &back_off).unwrap().contains("i/o timeout"));
    }
}
