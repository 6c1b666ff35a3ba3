//! `--patch`: what users merge into the pods and the objects.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::names::KSERVE_CONTAINER;
use super::pod::CONTAINER;
use crate::{Result, cannot, fail};

pub(super) const POD_KIND: &str = "Pod";

struct Patch {
    file: PathBuf,
    kind: String,
    content: Value,
}

pub(super) struct Patches(Vec<Patch>);

impl Patches {
    pub fn read(files: &[PathBuf]) -> Result<Self> {
        let mut patches = Vec::new();
        for file in files {
            // kubectl reads YAML 1.1, in which a file's mode of 0400 is octal.
            let options = serde_saphyr::options! { legacy_octal_numbers: true };
            let documents: Vec<Value> =
                serde_saphyr::from_multiple_with_options(&mkml_loader::read_text(file)?, options)
                    .map_err(cannot(format_args!("read {}", file.display())))?;
            for document in documents {
                patches.push(Patch::new(file.clone(), document)?);
            }
        }
        Ok(Self(patches))
    }

    pub fn apply(&self, kind: &str, object: &mut Value) {
        for patch in self.0.iter().filter(|patch| patch.kind == kind) {
            merge(object, &patch.content, "");
        }
    }

    /// Refuses a patch that would have no effect.
    pub fn check_kinds(&self, kinds: &[&str]) -> Result<()> {
        let Some(Patch { file, kind, .. }) = self.0.iter().find(|patch| !kinds.contains(&&*patch.kind)) else {
            return Ok(());
        };
        fail(format!("{} patches a {kind}, and these flags make only {}", file.display(), kinds.join(", ")))
    }
}

impl Patch {
    fn new(file: PathBuf, document: Value) -> Result<Self> {
        let refuse = |problem: &str| fail(format!("{} is no patch: {problem}", file.display()));
        let Value::Object(mut keys) = document else { return refuse("it must be a mapping") };
        keys.remove("apiVersion");
        let kind = match keys.remove("kind") {
            Some(Value::String(kind)) => kind,
            Some(_) => return refuse("its kind must be a name, such as Service"),
            None => POD_KIND.into(),
        };
        let is_bare_spec = !keys.contains_key("metadata") && !keys.contains_key("spec");
        let mut content = Value::Object(keys);
        if kind == POD_KIND {
            if is_bare_spec {
                content = json!({ "spec": content });
            }
            if let Some(key) =
                content.as_object().and_then(|keys| keys.keys().find(|&k| k != "metadata" && k != "spec"))
            {
                return refuse(&format!("a pod has metadata and spec, and no {key} beside them"));
            }
            if ["template", "predictor"].iter().any(|key| content["spec"].get(key).is_some()) {
                return refuse("this is not a pod's spec. Say which kind it is for, as in `kind: Deployment`");
            }
            let containers = content.pointer_mut("/spec/containers").and_then(Value::as_array_mut);
            for container in containers.into_iter().flatten().filter(|own| own["name"] == KSERVE_CONTAINER) {
                container["name"] = CONTAINER.into();
            }
        }
        if ["name", "namespace"].iter().any(|key| content["metadata"].get(key).is_some()) {
            return refuse("the name and namespace come from --id and --namespace, so leave them out");
        }
        if content["metadata"].get("annotations").is_some_and(|own| !own.is_object() && !own.is_null()) {
            return refuse("annotations must be a mapping");
        }
        Ok(Self { file, kind, content })
    }
}

/// A JSON merge patch (RFC 7386), but for lists of named items, which merge as in Kubernetes' strategic one.
fn merge(target: &mut Value, patch: &Value, field: &str) {
    let key = if field == "volumeMounts" { "mountPath" } else { "name" };
    match (&mut *target, patch) {
        (Value::Object(fields), Value::Object(changes)) => {
            for (name, change) in changes {
                if change.is_null() {
                    fields.remove(name);
                } else {
                    merge(fields.entry(name).or_insert(Value::Null), change, name);
                }
            }
        }
        (_, Value::Object(_)) => {
            *target = json!({});
            merge(target, patch, field);
        }
        (Value::Array(items), Value::Array(changes)) if items.iter().any(|item| item.get(key).is_some()) => {
            for change in changes {
                match items.iter_mut().find(|item| item.get(key) == change.get(key)) {
                    Some(item) => merge(item, change, ""),
                    None => items.push(change.clone()),
                }
            }
        }
        _ => *target = patch.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn named_items_merge_other_lists_are_replaced_and_null_removes() {
        let mut container = json!({
            "args": ["a"],
            "env": [{ "name": "A", "value": "1" }, { "name": "B", "value": "2" }],
            "volumeMounts": [{ "name": "cache", "mountPath": "/cache" }],
            "lifecycle": { "preStop": {} },
        });
        let patch = json!({
            "args": ["b"],
            "env": [{ "name": "B", "value": "3" }, { "name": "C", "value": "4" }],
            "volumeMounts": [{ "name": "cache", "mountPath": "/tmp" }],
            "lifecycle": null,
            "resources": { "limits": { "cpu": "1", "memory": null } },
        });
        merge(&mut container, &patch, "");
        let expected = json!({
            "args": ["b"],
            "env": [{ "name": "A", "value": "1" }, { "name": "B", "value": "3" }, { "name": "C", "value": "4" }],
            "volumeMounts": [{ "name": "cache", "mountPath": "/cache" }, { "name": "cache", "mountPath": "/tmp" }],
            "resources": { "limits": { "cpu": "1" } },
        });
        assert_eq!(container, expected);
    }
}
