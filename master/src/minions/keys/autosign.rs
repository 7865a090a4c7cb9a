//! The `autosign_file`: patterns of the ids whose keys are accepted without asking.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, ensure};
use brine_matchers::Pattern;
use brine_runtime::locked::Locked;
use brine_runtime::text;
use brine_wire::MinionId;

/// A line is also read as a regex only if it has one of these. Salt reads every line as one, so
/// that `web1.example` admits `web1-example`.
const REGEX_SYNTAX: [&str; 9] = ["\\", "(", "|", "+", "{", "^", "$", ".*", ".?"];

/// A file's inode, size and modification time.
type FileStamp = (u64, u64, SystemTime);

pub(super) struct AutosignFile {
    path: PathBuf,
    cached: Mutex<Option<(FileStamp, Arc<[Pattern]>)>>,
}

impl AutosignFile {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { path, cached: Mutex::default() }
    }

    /// A file that cannot be used matches no id. Blocks on the disk.
    pub(super) fn matches(&self, id: &MinionId) -> bool {
        let patterns = self.patterns().unwrap_or_else(|error| {
            tracing::warn!("{error:#}");
            Arc::default()
        });
        patterns.iter().any(|pattern| pattern.matches(id.as_str()).unwrap_or(false))
    }

    /// Reads the file again if it has changed.
    pub(super) fn patterns(&self) -> Result<Arc<[Pattern]>> {
        let read = || {
            let metadata = self.path.metadata()?;
            ensure!(metadata.mode() & 0o022 == 0, "others can write to it; run chmod go-w on it");
            let stamp = (metadata.ino(), metadata.size(), metadata.modified()?);
            let mut cached = self.cached.locked();
            if let Some((_, patterns)) = cached.as_ref().filter(|(known, _)| *known == stamp) {
                return Ok(patterns.clone());
            }
            let patterns = parse(&text::decode(&std::fs::read(&self.path)?)?)?;
            Ok(cached.insert((stamp, patterns.into())).1.clone())
        };
        read().with_context(|| format!("the autosign_file {} accepts no key", self.path.display()))
    }
}

fn parse(text: &str) -> Result<Vec<Pattern>> {
    let mut patterns = Vec::new();
    for (number, line) in (1..).zip(text.replace("\r\n", "\n").split(['\n', '\r']).map(str::trim)) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        patterns.push(Pattern::glob(line));
        // A line such as `*.db.*` is only a glob.
        if REGEX_SYNTAX.iter().any(|syntax| line.contains(syntax)) && !line.starts_with(['*', '?'])
        {
            let whole = Pattern::python_regex(line)
                .and_then(|_| Pattern::python_regex(&format!(r"(?:{line})\Z")));
            patterns.push(whole.map_err(|why| anyhow!("line {number}: {why}"))?);
        }
    }
    Ok(patterns)
}
