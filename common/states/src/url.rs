//! The address of a file on the file server.

use std::fmt;

use anyhow::{Context, Result};
use brine_runtime::url::redact;
use brine_sls::tree::TreePath;

/// `salt://PATH`, or `salt://PATH?saltenv=NAME`. A `|` before the path, with which Salt escapes
/// special characters, is dropped.
#[derive(
    Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct Url {
    pub environment: String,
    pub path: TreePath,
}

impl Url {
    pub fn parse(text: &str, saltenv: Option<String>) -> Result<Self> {
        let rest = text
            .strip_prefix("salt://")
            .with_context(|| format!("{:?} does not begin with salt://", redact(text)))?;
        let (path, named) = rest
            .rsplit_once("?saltenv=")
            .map_or((rest, None), |(path, it)| (path, Some(it.into())));
        let environment = named.or(saltenv).unwrap_or_else(|| "base".into());
        Ok(Self { environment, path: TreePath::new(path.strip_prefix('|').unwrap_or(path))? })
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "salt://{} in the environment {}", self.path, self.environment)
    }
}
