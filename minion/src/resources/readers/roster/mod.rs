//! A Salt roster as a source: a YAML map from host ids to their connection settings.

mod host;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use brine_runtime::locked::Locked;
use brine_runtime::yaml::{self, YamlError};

use super::error::{LineNumber, ReadError, SourceError};
use super::file::{self, Fingerprint};
use super::text::TextBuffer;

pub(crate) use self::host::SshHost;

/// The size limit of a roster, which is read into memory.
const MAX_BYTES: usize = 64 << 20;

/// A roster's hosts, by id.
pub(crate) type Hosts = Arc<BTreeMap<String, Arc<SshHost>>>;

pub(crate) struct Roster {
    path: PathBuf,
    last_good: Mutex<Option<(Fingerprint, Hosts)>>,
}

impl Roster {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self { path, last_good: Mutex::default() }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn fingerprint(&self) -> Fingerprint {
        Fingerprint::of(&self.path)
    }

    /// The hosts of the last successful read, which match the inventory. Reads the file if there
    /// has been none.
    pub(crate) fn hosts(&self) -> Result<Hosts, SourceError> {
        let last_good = self.last_good.locked().clone();
        let hosts = last_good.map_or_else(|| self.load(), |(_, hosts)| Ok(hosts));
        hosts.map_err(|error| SourceError { name: self.to_string(), kind: error })
    }

    pub(crate) fn load(&self) -> Result<Hosts, ReadError> {
        let mut last_good = self.last_good.locked();
        let fingerprint = self.fingerprint();
        if let Some((_, hosts)) = last_good.as_ref().filter(|(read, _)| *read == fingerprint) {
            return Ok(hosts.clone());
        }
        let text = read_text(&self.path);
        if self.fingerprint() != fingerprint {
            return Err(ReadError::Changed);
        }
        let hosts = self.parse(&text?)?;
        *last_good = Some((fingerprint, hosts.clone()));
        Ok(hosts)
    }

    pub(crate) fn parse(&self, text: &str) -> Result<Hosts, ReadError> {
        let is_filler = |line: &str| {
            let line = line.split('#').next().unwrap_or_default().trim();
            matches!(line, "" | "---" | "..." | "null" | "~") || line.starts_with('%')
        };
        if text.lines().all(is_filler) {
            return Err(ReadError::Message(
                "it is empty; for a roster with no hosts, write {}".into(),
            ));
        }
        let explain = |YamlError { line, problem, .. }| {
            let hint = match text.contains("{%") || text.contains("{{") {
                true => " (a roster is plain YAML here, and not a template)",
                false => "",
            };
            ReadError::AtLine(LineNumber(line as u64), problem + hint)
        };
        let dir = self.path.parent().unwrap_or(&self.path);
        let (mut hosts, mut unused) = (BTreeMap::new(), BTreeMap::new());
        for item in yaml::load_items(text).map_err(explain)? {
            let (host, unused_fields) = SshHost::read(&item, dir).map_err(explain)?;
            for field in unused_fields {
                unused.entry(field).or_insert(host.line);
            }
            if let Some(duplicate) = hosts.insert(host.id.clone(), Arc::new(host)) {
                let why =
                    format!("the id {:?} is given at line {} too", duplicate.id, duplicate.line);
                return Err(ReadError::AtLine(LineNumber(item.line() as u64), why));
            }
        }
        for (field, line) in unused {
            tracing::warn!("{self}: line {line}: `{field}` has no effect in Brine");
        }
        Ok(Arc::new(hosts))
    }
}

impl fmt::Display for Roster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "roster {}", self.path.display())
    }
}

fn read_text(path: &Path) -> Result<String, ReadError> {
    let (mut file, mut bytes) = (file::open(path)?, Vec::new());
    let mut text = TextBuffer::open(&mut file, None)?;
    loop {
        bytes.extend_from_slice(text.rest());
        text.consume(text.rest().len());
        if bytes.len() > MAX_BYTES {
            return Err(ReadError::Message(
                "it is larger than 64 MiB, the limit for a roster".into(),
            ));
        }
        if text.ended() {
            break;
        }
        text.read_more()?;
    }
    String::from_utf8(bytes).map_err(|error| {
        let good = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = memchr::memchr_iter(b'\n', good).count() + 1;
        ReadError::AtLine(
            LineNumber(line as u64),
            "it is not valid UTF-8; save the roster as UTF-8".into(),
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Hosts, String> {
        Roster::new("/etc/brine/roster".into()).parse(text).map_err(|error| error.to_string())
    }

    #[test]
    fn an_entry_may_be_an_address_or_empty_and_its_text_stays_as_written() {
        let text = "007: 10.0.0.7\nno:\nv6: {host: '[::1]', port: '22', passwd: 0123, priv: a%b}";
        let hosts = parse(text).unwrap();
        let addresses = ["007", "no", "v6"].map(|id| hosts[id].address.as_str());
        assert_eq!(addresses, ["10.0.0.7", "no", "::1"]);
        assert_eq!(hosts["v6"].password.as_ref().unwrap().expose(), "0123");
        assert_eq!(hosts["v6"].options, ["Port=22", r#"IdentityFile="/etc/brine/a%%b""#]);
    }

    #[test]
    fn unsafe_values_and_options_are_rejected_with_the_field_name() {
        for (fields, why) in [
            ("host: -oProxyCommand=id", "a.host: "),
            ("host: 'b;id'", "a.host: "),
            ("host: root@b", "a.host: "),
            ("host: 'b:22'", "a.host: "),
            ("user: $(id)", "a.user: "),
            ("sudo: true, sudo_user: -s", "a.sudo_user: "),
            ("sudo_user: www", "a.sudo_user: it needs `sudo: true`"),
            ("port: 0", "a.port: "),
            ("priv: '${HOME}/key'", "a.priv: "),
            ("passwd: sdb://vault/a", "a.passwd: "),
            ("ssh_options: -v", "a.ssh_options: write each"),
            ("ssh_options: [stricthostkeychecking no]", "a.ssh_options: host keys are always"),
            ("ssh_options: [UserKnownHostsFile=/dev/null]", "a.ssh_options: host keys are always"),
            ("ssh_options: [ControlPath=/tmp/x]", "a.ssh_options: Brine sets ControlPath"),
            ("ignore_host_keys: true", "a.ignore_host_keys: unknown key"),
            ("ssh_pre_flight: /x", "a.ssh_pre_flight: unknown key"),
        ] {
            let error = parse(&format!("b:\na: {{{fields}}}")).err().unwrap();
            assert!(error.starts_with(&format!("line 2: {why}")), "{error}");
        }
    }

    #[test]
    fn a_misplaced_password_is_neither_an_address_nor_in_the_error() {
        for text in [
            "a:\npasswd: hunter2",
            "a: {passwd:hunter2}",
            "a: {passwd: x,hunter2}",
            "a:\n  passwd:hunter2",
            "a:\n  passwd: [hunter2]",
            "a:\n  passwd: *hunter2",
            "a:\n  passwd: {hunter2}",
            "a:\n  grains:\n    passwd: hunter2",
        ] {
            let error = parse(text).err().unwrap();
            assert!(error.starts_with("line ") && !error.contains("hunter2"), "{error}");
        }
    }
}
