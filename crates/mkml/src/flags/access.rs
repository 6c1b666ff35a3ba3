//! The flags that say who may call a server.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use clap::builder::{BoolishValueParser, NonEmptyStringValueParser};

#[derive(clap::Args)]
pub struct AccessArgs {
    /// Require `Authorization: Bearer KEY` on every route but the probes, metrics, version, schema and playground page
    /// [default: VLLM_API_KEY]
    #[arg(long, env = "MKML_API_KEY", hide_env_values = true, value_name = "KEY", value_parser = NonEmptyStringValueParser::new())]
    api_key: Option<String>,
    /// Refuse to start without a key, as when a Secret lacks the key
    #[arg(long, env = "MKML_REQUIRE_AUTH", value_parser = BoolishValueParser::new())]
    require_auth: bool,
    /// Let --enable-lora open its routes to other machines with no key
    #[arg(long, env = "MKML_ALLOW_UNAUTHENTICATED", value_parser = BoolishValueParser::new())]
    allow_unauthenticated: bool,
}

impl AccessArgs {
    pub fn key(&self) -> Result<Option<String>> {
        let key = self.api_key.clone().or_else(vllm_key);
        ensure!(
            key.is_some() || !self.require_auth,
            "this server must have an API key, and has none. Set MKML_API_KEY, which a pod takes from a --secret"
        );
        Ok(key)
    }

    /// Whoever calls those routes can have the server read any adapter that the server can reach.
    pub fn check_lora_routes(&self, address: IpAddr) -> Result<()> {
        ensure!(
            address.to_canonical().is_loopback() || self.allow_unauthenticated || self.key()?.is_some(),
            "--enable-lora on {address} would let any client load and unload fine-tunes. \
             Give --api-key, or --allow-unauthenticated if that is meant"
        );
        Ok(())
    }
}

/// As in vLLM, an empty variable is no key.
pub fn vllm_key() -> Option<String> {
    std::env::var("VLLM_API_KEY").ok().filter(|key| !key.is_empty())
}
