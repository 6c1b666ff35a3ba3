//! Small objects under a prefix in S3.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::path::Path;
use object_store::{ClientConfigKey, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, UpdateVersion};

use crate::{Error, Result};

const UPDATE_ATTEMPTS: u64 = 100;
const READ_TIMEOUT: &str = "30s";

#[derive(Clone)]
pub struct Bucket {
    pub(crate) s3: Arc<AmazonS3>,
    /// Has no read timeout, which would run while a large body is still being sent.
    pub(crate) uploader: Arc<AmazonS3>,
    pub(crate) read_timeout: Duration,
    name: String,
    prefix: Path,
}

pub(crate) struct Listing {
    pub files: Vec<ObjectMeta>,
    pub children: Vec<String>,
}

impl Listing {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.files.iter().filter_map(|file| file.location.filename())
    }
}

impl Bucket {
    pub(crate) fn open(url: &str) -> Result<Self> {
        // A URL is not repeated until it is known to hold no password.
        let refuse =
            |problem: &str| Error::Refused(format!("a store is a folder or s3://BUCKET/PREFIX, and {problem}"));
        let rest = url.strip_prefix("s3://").ok_or_else(|| refuse("this URL is of another kind"))?;
        let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c)) {
            return Err(refuse("this bucket's name is not valid. Credentials go in the AWS_ variables"));
        }
        let prefix = Path::parse(prefix).map_err(|error| refuse(&format!("this prefix is not valid: {error}")))?;

        let mut builder = AmazonS3Builder::from_env().with_bucket_name(name);
        // As AWS's own tools do, an endpoint that says http:// is taken at its word.
        let endpoints = [AmazonS3ConfigKey::Endpoint, AmazonS3ConfigKey::S3Endpoint];
        if endpoints.iter().filter_map(|key| builder.get_config_value(key)).any(|url| url.starts_with("http://")) {
            builder = builder.with_allow_http(true);
        }
        // The library's 30 s are too few for a part on a slow link.
        if std::env::var_os("AWS_TIMEOUT").is_none() {
            builder = builder.with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), "10m");
        }
        let key = AmazonS3ConfigKey::Client(ClientConfigKey::ReadTimeout);
        let timeout = builder.get_config_value(&key).unwrap_or_else(|| READ_TIMEOUT.into());
        let read_timeout = humantime::parse_duration(&timeout).ok().filter(|timeout| !timeout.is_zero());
        let read_timeout = read_timeout
            .ok_or_else(|| Error::Refused(format!("AWS_READ_TIMEOUT is {timeout}. Give a time such as 30s")))?;

        let failed = |cause: object_store::Error| Error::S3 { url: url.into(), cause: cause.into() };
        let s3 = builder.clone().with_config(key, timeout).build().map_err(failed)?;
        let uploader = builder.with_config(key, "1year").with_credentials(s3.credentials().clone());
        let uploader = uploader.build().map_err(failed)?;
        Ok(Self { s3: s3.into(), uploader: uploader.into(), read_timeout, name: name.into(), prefix })
    }

    /// The prefix's last part, or else the bucket's name.
    pub(crate) fn last_name(&self) -> &str {
        self.prefix.filename().unwrap_or(&self.name)
    }

    pub(crate) fn child(&self, name: &str) -> Self {
        Self { prefix: self.path(name), ..self.clone() }
    }

    pub(crate) fn path(&self, name: &str) -> Path {
        self.prefix.clone().join(name)
    }

    pub(crate) fn failed(&self) -> impl Fn(object_store::Error) -> Error {
        |cause| Error::S3 { url: self.to_string(), cause: cause.into() }
    }

    /// A prefix ends at a slash, so `m` does not take in `m-2`.
    pub(crate) async fn list(&self) -> Result<Listing> {
        let found = self.s3.list_with_delimiter(Some(&self.prefix)).await.map_err(self.failed())?;
        let children = found.common_prefixes.iter().filter_map(|prefix| Some(prefix.filename()?.into())).collect();
        // Consoles mark a folder with an empty object of its own name.
        let files = found.objects.into_iter().filter(|file| file.location != self.prefix).collect();
        Ok(Listing { files, children })
    }

    pub(crate) async fn read(&self, name: &str) -> Result<Option<(Vec<u8>, UpdateVersion)>> {
        let found = match self.s3.get(&self.path(name)).await {
            Err(object_store::Error::NotFound { .. }) => return Ok(None),
            found => found.map_err(self.failed())?,
        };
        let version = UpdateVersion { e_tag: found.meta.e_tag.clone(), version: found.meta.version.clone() };
        Ok(Some((found.bytes().await.map_err(self.failed())?.into(), version)))
    }

    pub(crate) async fn modified(&self, name: &str) -> Result<SystemTime> {
        Ok(self.s3.head(&self.path(name)).await.map_err(self.failed())?.last_modified.into())
    }

    pub(crate) async fn write(&self, name: &str, content: Vec<u8>) -> Result<()> {
        self.s3.put(&self.path(name), content.into()).await.map(drop).map_err(self.failed())
    }

    pub(crate) async fn delete(&self, name: &str) -> Result<()> {
        match self.s3.delete(&self.path(name)).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            deleted => deleted.map_err(self.failed()),
        }
    }

    /// The write is conditional on what was read, and starts over if another came between.
    pub(crate) async fn update<E: From<Error>>(
        &self,
        name: &str,
        mut change: impl FnMut(Option<&[u8]>) -> std::result::Result<Vec<u8>, E>,
    ) -> std::result::Result<(), E> {
        for attempt in 1..=UPDATE_ATTEMPTS {
            let (content, version) = self.read(name).await?.unzip();
            let mode = version.map_or(PutMode::Create, PutMode::Update);
            match self.s3.put_opts(&self.path(name), change(content.as_deref())?.into(), mode.into()).await {
                Err(object_store::Error::Precondition { .. } | object_store::Error::AlreadyExists { .. }) => {
                    tokio::time::sleep(Duration::from_millis(fastrand::u64(..20 * attempt))).await;
                }
                written => return Ok(written.map(drop).map_err(self.failed())?),
            }
        }
        Err(Error::Refused(format!("{self}/{name} keeps changing. Try again")).into())
    }
}

impl fmt::Display for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(format!("s3://{}/{}", self.name, self.prefix).trim_end_matches('/'))
    }
}
