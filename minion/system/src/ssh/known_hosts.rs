//! A `known_hosts` file, of one user or of the whole host.
//!
//! A host's lines are those that name it, in plain text or hashed. A line that only matches it by a
//! wildcard, or that has a marker such as `@revoked`, is never changed.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use brine_runtime::accounts;
use brine_wire::value::{Value, json};
use hmac::{Hmac, KeyInit, Mac};
use sha1::Sha1;

use super::KeyFile;
use super::key::{KeyType, PublicKey, first_word};
use crate::command::SystemCommand;
use crate::filesystem::Algorithm;
use crate::{Exec, check_characters, checked_text};

const DEFAULT_PORT: u16 = 22;
const HASH_PREFIX: &str = "|1|";
const SCAN_ATTEMPTS: usize = 3;

checked_text!(
    /// A host's name or address, or several of them separated by commas.
    HostName,
    |text| text.split(',').try_for_each(|name| check_characters(name, "a host", "-_.:[]%*?"))
);

/// One key of one host.
#[derive(Clone)]
pub struct Entry {
    /// The first field of the line.
    hosts: String,
    pub key: PublicKey,
}

impl Entry {
    fn parse(line: &str) -> Option<Self> {
        let (hosts, rest) = first_word(line);
        let (key, _) = PublicKey::parse(rest).filter(|_| !hosts.starts_with(['#', '@']))?;
        Some(Self { hosts: hosts.into(), key })
    }

    fn names(&self, name: &str) -> bool {
        self.hosts.split(',').any(|field| is_name(field, name))
    }

    fn line(&self) -> String {
        format!("{} {} {}", self.hosts, self.key.kind, self.key.blob)
    }
}

/// A list of maps, or null if there are no entries.
pub fn describe(entries: &[Entry], hash: Option<Algorithm>) -> Value {
    let describe = |Entry { hosts, key }: &Entry| {
        let fingerprint = key.fingerprint(hash);
        json!({"hostname": hosts, "key": key.blob, "enc": key.kind, "fingerprint": fingerprint})
    };
    if entries.is_empty() { Value::Null } else { entries.iter().map(describe).collect() }
}

fn is_name(field: &str, name: &str) -> bool {
    let Some(hash) = field.strip_prefix(HASH_PREFIX) else {
        return field.eq_ignore_ascii_case(name);
    };
    let salt = BASE64_STANDARD.decode(hash.split('|').next().unwrap_or_default());
    salt.is_ok_and(|salt| hashed_with(name, &salt) == field)
}

/// ssh cannot match a hashed wildcard, so such a name stays as it is.
fn hashed(name: &str) -> String {
    let salt: [u8; 20] = std::array::from_fn(|_| fastrand::u8(..));
    if name.contains(['*', '?', '!', '|']) { name.into() } else { hashed_with(name, &salt) }
}

fn hashed_with(name: &str, salt: &[u8]) -> String {
    let mut mac = Hmac::<Sha1>::new_from_slice(salt).expect("HMAC takes a key of any length");
    mac.update(name.to_ascii_lowercase().as_bytes());
    let hash = BASE64_STANDARD.encode(mac.finalize().into_bytes());
    format!("{HASH_PREFIX}{}|{hash}", BASE64_STANDARD.encode(salt))
}

/// A host, and what its key must be. With neither `key` nor `fingerprint`, it is whatever the host
/// offers.
pub struct Host<'a> {
    pub name: &'a HostName,
    pub port: Option<u16>,
    pub kind: Option<&'a KeyType>,
    pub key: Option<&'a str>,
    pub fingerprint: Option<&'a str>,
    pub fingerprint_hash: Option<Algorithm>,
    /// Whether the name is hashed in a new line.
    pub is_hashed: bool,
    /// In seconds.
    pub timeout: Option<u32>,
}

impl<'a> Host<'a> {
    pub fn new(name: &'a HostName, port: Option<u16>) -> Self {
        Self {
            name,
            port,
            kind: None,
            key: None,
            fingerprint: None,
            fingerprint_hash: None,
            is_hashed: false,
            timeout: None,
        }
    }

    pub fn check(&self) -> Result<()> {
        ensure!(
            self.key.is_none() || self.fingerprint.is_none(),
            "`key` and `fingerprint` cannot be combined"
        );
        self.given_key().map(drop)
    }

    fn given_key(&self) -> Result<Option<PublicKey>> {
        self.key.map(|blob| PublicKey::new(blob.trim(), self.kind)).transpose()
    }

    /// Its names as ssh looks them up.
    fn names(&self) -> Vec<String> {
        let with_port = |name: &str| match self.port.filter(|port| *port != DEFAULT_PORT) {
            Some(port) => format!("[{name}]:{port}"),
            None => name.to_owned(),
        };
        self.name.split(',').map(with_port).collect()
    }

    fn is_pinned(&self) -> bool {
        self.key.is_some() || self.fingerprint.is_some()
    }

    fn accepts(&self, key: &PublicKey) -> bool {
        let has_fingerprint = |wanted: &str| {
            key.fingerprint(self.fingerprint_hash).is_some_and(|it| it.eq_ignore_ascii_case(wanted))
        };
        match (self.key, self.fingerprint) {
            (Some(blob), _) => key.blob == blob.trim(),
            (None, Some(wanted)) => has_fingerprint(wanted.trim()),
            (None, None) => self.has_type_of(key),
        }
    }

    /// `ssh-keyscan` does not tell the sizes of ECDSA apart.
    fn has_type_of(&self, key: &PublicKey) -> bool {
        let family = |kind: &str| kind.trim_end_matches(|it: char| it.is_ascii_digit()).to_owned();
        self.kind.is_none_or(|kind| family(&kind.0) == family(&key.kind))
    }

    fn entry(&self, name: &str, key: &PublicKey) -> Entry {
        Entry { hosts: if self.is_hashed { hashed(name) } else { name.into() }, key: key.clone() }
    }

    /// Asks the host for its keys. There are none if it does not answer.
    pub fn scan(&self, ctx: &dyn Exec) -> Result<Vec<Entry>> {
        let (port, timeout) = (self.port.unwrap_or(DEFAULT_PORT), self.timeout.unwrap_or(5));
        for _ in 0..SCAN_ATTEMPTS {
            let command = SystemCommand::new("ssh-keyscan")
                .args(["-p", &port.to_string(), "-T", &timeout.to_string()])
                .args(self.kind.iter().flat_map(|kind| ["-t", kind.0.as_str()]))
                .arg("--")
                .args(self.name.split(',').take(1));
            let output = ctx.run(command)?.stdout;
            let found = output.lines().filter_map(Entry::parse).filter(|it| it.key.is_valid());
            let entries = Vec::from_iter(found.map(|it| self.entry(&self.names()[0], &it.key)));
            if !entries.is_empty() {
                return Ok(entries);
            }
        }
        Ok(Vec::new())
    }

    /// The given key, or else the keys that the host offers.
    fn current_keys(&self, ctx: &dyn Exec) -> Result<Vec<PublicKey>> {
        if let Some(key) = self.given_key()? {
            return Ok(vec![key]);
        }
        let keys = Vec::from_iter(self.scan(ctx)?.into_iter().map(|entry| entry.key));
        ensure!(!keys.is_empty(), "ssh-keyscan got no key from {}", self.name);
        ensure!(
            self.fingerprint.is_none() || keys.iter().any(|key| self.accepts(key)),
            "no key of {} has that fingerprint",
            self.name
        );
        Ok(keys)
    }
}

pub struct KnownHosts(KeyFile);

impl KnownHosts {
    pub fn open(ctx: &dyn Exec, user: Option<&str>, config: Option<&str>) -> Result<Self> {
        let find = |name| accounts::user(name)?.with_context(|| format!("there is no user {name}"));
        let user = user.map(find).transpose()?;
        let default = if user.is_some() { ".ssh/known_hosts" } else { "/etc/ssh/ssh_known_hosts" };
        KeyFile::open(ctx, user, Path::new(config.unwrap_or(default))).map(Self)
    }

    pub fn save(&self, ctx: &dyn Exec) -> Result<()> {
        self.0.save(ctx)
    }

    fn all(&self) -> impl Iterator<Item = Entry> {
        self.0.file.lines.iter().filter_map(|line| Entry::parse(line))
    }

    pub fn entries(&self, host: &Host<'_>) -> Vec<Entry> {
        let names = host.names();
        self.all().filter(|entry| names.iter().any(|name| entry.names(name))).collect()
    }

    /// Whether each of the host's names has an acceptable key. The host is not contacted.
    pub fn has(&self, host: &Host<'_>) -> bool {
        host.names().iter().all(|name| self.all().any(|it| it.names(name) && host.accepts(&it.key)))
    }

    /// Stores the host's acceptable keys, and removes those of its type that it no longer has.
    /// Returns the acceptable entries if anything changed.
    pub fn set(&mut self, ctx: &dyn Exec, host: &Host<'_>) -> Result<Option<Vec<Entry>>> {
        if host.is_pinned() && self.has(host) {
            return Ok(None);
        }
        let keys = host.current_keys(ctx)?;
        let is_stale = |key: &PublicKey| {
            let is_replaced = match host.key {
                Some(_) => keys.iter().any(|new| new.kind == key.kind),
                None => host.has_type_of(key),
            };
            is_replaced && !keys.contains(key)
        };
        let is_wanted = |key: &PublicKey| !host.is_pinned() || host.accepts(key);
        for name in host.names() {
            self.remove_name(&name, &is_stale);
            for key in keys.iter().filter(|key| is_wanted(key)) {
                if !self.all().any(|entry| entry.key == *key && entry.names(&name)) {
                    self.0.file.lines.push(host.entry(&name, key).line());
                }
            }
        }
        let mut new = self.entries(host);
        new.retain(|entry| keys.contains(&entry.key) && is_wanted(&entry.key));
        Ok(self.0.file.is_changed().then_some(new))
    }

    pub fn remove(&mut self, host: &Host<'_>) {
        host.names().iter().for_each(|name| self.remove_name(name, &|_| true));
    }

    /// A line that also names other hosts stays, for them.
    fn remove_name(&mut self, name: &str, is_stale: &dyn Fn(&PublicKey) -> bool) {
        self.0.file.lines.retain_mut(|line| {
            let entry = Entry::parse(line).filter(|it| it.names(name) && is_stale(&it.key));
            let Some(Entry { hosts, .. }) = entry else { return true };
            let others = Vec::from_iter(hosts.split(',').filter(|field| !is_name(field, name)));
            *line = line.replacen(&hosts, &others.join(","), 1);
            !others.is_empty()
        });
    }

    /// Replaces each name with its hash, on a line of its own.
    pub fn hash_names(&mut self) {
        for line in std::mem::take(&mut self.0.file.lines) {
            let entry = Entry::parse(&line).filter(|it| !it.hosts.contains(['*', '?', '!', '|']));
            match entry {
                Some(Entry { hosts, .. }) => {
                    let lines =
                        hosts.split(',').map(|name| line.replacen(&hosts, &hashed(name), 1));
                    self.0.file.lines.extend(lines);
                }
                None => self.0.file.lines.push(line),
            }
        }
    }
}
