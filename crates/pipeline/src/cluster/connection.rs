//! Finds the cluster that a submission is to be on, or is on.

use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use kube::{Client, Config};
use mkml_store::redact;

use super::names::{MAX_LABEL_BYTES, service_name};
use super::{Cluster, Manifests};
use crate::record::Placement;
use crate::{Kind, Result, Target, cannot, fail};

const FINDING: &str = "find a cluster (set KUBECONFIG, or --context)";

impl Cluster {
    pub async fn chosen(id: &str, target: &Target, manifests: &Manifests) -> Result<Self> {
        let options = &target.cluster;
        let mut cluster = Self::at(id, target.kind, options.context.clone(), options.namespace.clone()).await?;
        cluster.placement.revision = manifests.revision.clone();
        Ok(cluster)
    }

    /// By default, in the current context and its namespace.
    pub async fn at(id: &str, target: Kind, context: Option<String>, namespace: Option<String>) -> Result<Self> {
        let context = context.or_else(|| Kubeconfig::read().ok()?.current_context);
        let config = configuration(context.clone()).await?;
        let namespace = namespace.unwrap_or_else(|| config.default_namespace.clone());
        let service = service_name(id, target);
        if target == Kind::Kserve && service.len() + 1 + namespace.len() > MAX_LABEL_BYTES {
            return fail(format!("{service}-{namespace} is too long a host name for KServe. Give a shorter --id"));
        }
        let url = format!("http://{service}.{namespace}.svc");
        let placement = Placement { target, context, server: server(&config), namespace, url, revision: String::new() };
        Self::connect(id, config, placement)
    }

    /// By the recorded context, whichever is current now.
    pub async fn holding(id: &str, placement: &Placement) -> Result<Self> {
        let config = configuration(placement.context.clone()).await?;
        if server(&config) != placement.server {
            return fail(format!(
                "{id} is on the cluster at {}, and its context now leads to {}",
                placement.server,
                server(&config)
            ));
        }
        Self::connect(id, config, placement.clone())
    }

    fn connect(id: &str, config: Config, placement: Placement) -> Result<Self> {
        let mut once = config.clone();
        once.default_retry = false;
        let [client, proxy] = [config, once].map(|config| Client::try_from(config).map_err(cannot(FINDING)));
        Ok(Self { client: client?, proxy: proxy?, id: id.into(), placement })
    }
}

fn server(config: &Config) -> String {
    redact(&config.cluster_url.to_string())
}

async fn configuration(context: Option<String>) -> Result<Config> {
    if context.is_none() {
        return Config::incluster().map_err(cannot(FINDING));
    }
    match Config::from_kubeconfig(&KubeConfigOptions { context, ..Default::default() }).await {
        // The parser's own error would quote the file, credentials and all.
        Err(KubeconfigError::Parse(_)) => fail("the kubeconfig is not valid YAML"),
        config => config.map_err(cannot(FINDING)),
    }
}
