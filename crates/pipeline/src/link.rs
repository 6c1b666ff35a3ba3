//! A way to a submission's servers.

use mkml_profiler::Endpoint;

use crate::Result;
use crate::cluster::Tunnel;
use crate::local::LocalServer;

pub(crate) enum Link {
    Local(Box<LocalServer>),
    /// The address of a local server that another command keeps up.
    Running(String),
    Cluster(Tunnel),
}

impl Link {
    pub fn endpoint(&self, api_key: Option<&str>) -> Result<Endpoint> {
        let url = match self {
            Self::Local(server) => &server.url,
            Self::Running(url) => url,
            Self::Cluster(tunnel) => &tunnel.url,
        };
        Ok(Endpoint::new(url, api_key.map(Into::into))?)
    }

    /// Confirms that the servers want a key, and take this one.
    pub async fn check_key(&self, api_key: Option<&str>) -> Result<()> {
        Ok(self.endpoint(api_key)?.check_key().await?)
    }
}
