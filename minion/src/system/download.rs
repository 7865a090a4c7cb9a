//! Brings a package or a key into a file.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use brine_common::python;
use brine_common::tree::Content;
use brine_wire::Call;
use brine_wire::value::Value;

use super::without_credentials;
use crate::functions::{Tool, Work};

pub(crate) fn is_on_the_web(url: &str) -> bool {
    ["https://", "http://"].iter().any(|scheme| url.starts_with(scheme))
}

/// `url` is `salt://`, `http://`, `https://`, `file://` or an absolute path.
pub(crate) fn download(work: &Work, url: &str, file: &Path) -> Result<()> {
    let fetched = match url.strip_prefix("file://").unwrap_or(url) {
        path if path.starts_with('/') => copy(path, file),
        _ if is_on_the_web(url) => curl(work, url, file),
        _ if url.starts_with("salt://") => {
            let args = vec![Value::from(url).into()];
            let call = Call { function: "cp.cache_file".into(), args, ..Call::default() };
            work.call(&call).and_then(|cached| copy(&python::text(&cached.value), file))
        }
        _ => bail!("{:?} is no salt, http or https URL, nor a path", without_credentials(url)),
    };
    fetched.with_context(|| format!("cannot get {}", without_credentials(url)))
}

pub(crate) fn save(content: &Content, file: &Path) -> Result<()> {
    let (mut file, mut length) = (File::create(file)?, 0);
    loop {
        let piece = content.piece(length)?;
        if piece.is_empty() {
            return Ok(());
        }
        file.write_all(&piece)?;
        length += piece.len() as u64;
    }
}

fn copy(path: &str, file: &Path) -> Result<()> {
    save(&Content::File(File::open(path)?), file)
}

/// The URL may hold a password, so it goes by standard input.
fn curl(work: &Work, url: &str, file: &Path) -> Result<()> {
    let is_odd = |it: char| it.is_whitespace() || it.is_control() || "\"\\".contains(it);
    ensure!(!url.contains(is_odd), "a URL cannot hold a space, a quote or a backslash");
    let redirects = if url.starts_with("https") { "=https" } else { "=http,https" };
    let curl = Tool::new("curl")
        .args(["--disable", "--silent", "--show-error", "--fail", "--globoff", "--location"])
        .args(["--connect-timeout", "60", "--speed-time", "120", "--proto-redir", redirects])
        .args(["--config", "-", "--output", &file.to_string_lossy()]);
    work.output(curl.stdin(format!("url = \"{url}\"\n"))).map(drop)
}
