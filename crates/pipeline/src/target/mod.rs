//! The flags that say where and how a submission is to run.

mod options;

use std::collections::BTreeMap;
use std::time::Duration;

use bytesize::ByteSize;
use mkml_store::{is_secret, redact};

pub(crate) use self::options::ClusterOptions;
use self::options::LoraOptions;
use crate::{Kind, Result, fail};

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Target")]
pub struct Target {
    /// Where to run it
    #[arg(long = "target", env = "MKML_TARGET", value_name = "TARGET", value_enum, default_value_t)]
    pub kind: Kind,
    /// auto, cpu, cuda or cuda:N. With cpu, a pod asks for no GPU [default: auto locally, cuda on a cluster]
    #[arg(long)]
    device: Option<String>,
    /// CPU threads [default: the cores that the process may use]
    // No variable here or for the device: the shell's describe this machine, and local processes inherit them anyway.
    #[arg(long)]
    threads: Option<std::num::NonZeroUsize>,
    /// Host memory for the prompts that leave the GPU's KV cache, such as 32GB. A server's pod gets it beside --memory
    #[arg(long, env = "MKML_HOST_CACHE_SIZE")]
    host_cache_size: Option<ByteSize>,
    /// A variable for quantizing and serving, such as MKML_MAX_NUM_SEQS=128. May be given several times
    #[arg(long = "env", value_name = "NAME=VALUE")]
    pub(crate) variables: Vec<String>,
    /// How long a cluster may take to quantize, and again to be ready
    #[arg(long, value_name = "SECONDS", default_value_t = Self::USUAL_TIMEOUT)]
    timeout: u32,
    /// The key that the servers are to have.
    #[arg(skip)]
    pub api_key: Option<String>,
    #[command(flatten)]
    pub(crate) cluster: ClusterOptions,
    #[command(flatten)]
    pub(crate) loras: LoraOptions,
}

impl Target {
    pub(crate) const USUAL_TIMEOUT: u32 = 1800;

    pub(crate) fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout.into())
    }

    /// Whether `--env` gives the servers fine-tunes that have no records.
    pub(crate) fn has_own_fine_tunes(&self) -> Result<bool> {
        Ok(self.variables()?.keys().any(|name| name == "MKML_LORA_MODULES" || name == "MKML_LORA_STORE"))
    }

    /// As Kubernetes spells a quantity.
    pub(crate) fn server_memory(&self) -> Result<String> {
        let variables = self.variables()?;
        let has_gpu = variables.get("MKML_DEVICE").is_none_or(|device| device != "cpu");
        let Some(cache) = variables.get("MKML_HOST_CACHE_SIZE").filter(|_| has_gpu) else {
            return Ok(self.cluster.memory.clone());
        };
        let (Ok(memory), Ok(cache)) = (self.cluster.memory.parse::<ByteSize>(), cache.parse::<ByteSize>()) else {
            return fail("--memory and --host-cache-size must both be sizes such as 16Gi, since they are added");
        };
        Ok(format!("{}Mi", memory.0.saturating_add(cache.0).div_ceil(1 << 20)))
    }

    /// What the flags set, for the processes and pods that do the work.
    pub(crate) fn variables(&self) -> Result<BTreeMap<String, String>> {
        // Of the shell's devices, only this one means the same in a pod.
        let shells_cpu = || std::env::var("MKML_DEVICE").ok().filter(|device| device == "cpu");
        let flags = [
            ("MKML_DEVICE", self.device.clone().or_else(shells_cpu)),
            ("MKML_THREADS", self.threads.map(|count| count.to_string())),
            ("MKML_HOST_CACHE_SIZE", self.host_cache_size.map(|size| size.0.to_string())),
        ];
        let mut variables: BTreeMap<_, _> =
            flags.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect();
        for pair in &self.variables {
            let Some((name, value)) = pair.split_once('=').filter(|(name, _)| !name.is_empty()) else {
                return fail("--env takes NAME=VALUE");
            };
            if is_secret(name) || redact(value) != value {
                return fail(format!(
                    "{name} holds a secret. Export it for the local target, or give a cluster --secret"
                ));
            }
            variables.insert(name.into(), value.into());
        }
        Ok(variables)
    }
}
