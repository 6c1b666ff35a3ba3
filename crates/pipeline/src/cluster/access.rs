//! Whether a cluster's servers must have an API key. Only a Secret can give a pod one.

use serde_json::Value;

use super::names::{PRIVATE, SERVICE, VISIBILITY};
use super::objects::{Objects, items, pod_spec};
use crate::{Kind, Result, Target, fail};

/// With this variable a server starts only with a key, so no pod is open even for a moment.
pub(super) const REQUIRE_KEY: &str = "MKML_REQUIRE_AUTH";
const KEY_VARIABLES: [&str; 2] = ["MKML_API_KEY", "VLLM_API_KEY"];

/// Refuses objects that need a key, and whose pods have nowhere to take one from.
pub(super) fn needs_key(service: &Objects, target: &Target, is_key_given: bool) -> Result<bool> {
    let workload = service.workload().expect("every target has one");
    let exposure = exposure(service, workload, target).filter(|_| !target.cluster.allow_unauthenticated);
    let container = &pod_spec(workload)["containers"][0];
    let names_key = |variable: &Value| KEY_VARIABLES.iter().any(|&name| variable["name"] == name);
    if items(&container["envFrom"]).next().is_some() || items(&container["env"]).any(names_key) {
        return Ok(is_key_given || exposure.is_some());
    }
    let advice = "Put MKML_API_KEY in a Secret, and name the Secret with --secret";
    if is_key_given {
        return fail(format!("--api-key cannot take effect, since pods take a key only from a Secret. {advice}"));
    }
    let Some(exposure) = exposure else { return Ok(false) };
    fail(format!(
        "{exposure} would open the server to anyone, with no API key. {advice}, or give --allow-unauthenticated if that \
         is meant"
    ))
}

/// What lets requests in from outside the cluster.
fn exposure(service: &Objects, workload: &Value, target: &Target) -> Option<&'static str> {
    if target.cluster.expose {
        return Some("--expose");
    }
    let is_routed = target.kind == Kind::Kserve && workload["metadata"]["labels"][VISIBILITY] != PRIVATE;
    let has_outer_address = service.of(SERVICE).is_some_and(|service| {
        let spec = &service["spec"];
        matches!(spec["type"].as_str(), Some("LoadBalancer" | "NodePort")) || spec["externalIPs"].is_array()
    });
    (is_routed || has_outer_address).then_some("--patch")
}
