//! Users in a file that Apache's `htpasswd` writes. It is read again whenever it has changed.

mod hash;

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use brine_runtime::config::Settings;
use brine_runtime::locked::Locked;
use brine_runtime::text;
use brine_wire::value::{Map, Value};

use self::hash::Hash;
use crate::digest::digest;
use crate::outcome::{Identity, Refusal};

const MAX_BYTES: u64 = 16 << 20;
/// `htpasswd` empties the file before it fills it, and two writes in one tick of the clock have one
/// timestamp. So a file is read only once it has been left alone for this long.
const SETTLING_TIME: Duration = Duration::from_millis(25);

pub(crate) struct Htpasswd {
    path: PathBuf,
    loaded: Mutex<(Option<Stamp>, Arc<Users>)>,
}

/// Each user's hash, or why it cannot be used.
type Users = BTreeMap<String, Result<Hash, String>>;

/// The inode, the size and the time of the last change.
type Stamp = (u64, u64, i64, i64);

fn stamp(file: &Metadata) -> Stamp {
    (file.ino(), file.len(), file.ctime(), file.ctime_nsec())
}

impl Htpasswd {
    /// `entries` are the rules of `external_auth.file`, among which are its options.
    pub(crate) fn read(settings: &Settings, entries: &Map) -> Result<Self> {
        let invalid =
            |key: &str, why: &str| settings.invalid(&format!("external_auth.file.{key}"), why);
        let option = |key: &str| entries.get(key).and_then(Value::as_str);
        if !option("^filetype").is_some_and(|kind| kind.eq_ignore_ascii_case("htpasswd")) {
            let why = "it must be htpasswd, since Salt's text and htdigest files do not protect \
                       passwords; write the file with `htpasswd -B`";
            return Err(invalid("^filetype", why));
        }
        let is_unknown =
            |key: &&str| key.starts_with('^') && !["^filename", "^filetype"].contains(key);
        if let Some(key) = entries.keys().map(|key| key.as_str()).find(is_unknown) {
            return Err(invalid(key, "unknown option; there are ^filename and ^filetype"));
        }
        let name = option("^filename").ok_or_else(|| invalid("^filename", "it must be a path"))?;
        let file = Self { path: settings.dir().join(name), loaded: Mutex::default() };
        if let Err(error) = file.users() {
            tracing::warn!("nobody can sign in with the eauth `file`: {error:#}");
        }
        Ok(file)
    }

    pub(crate) fn check(&self, user: &str, password: &str) -> Result<Identity, Refusal> {
        let users = self.users()?;
        let why = match users.get(user) {
            Some(Ok(hash)) if hash.matches(password) => {
                return Ok(Identity { user: user.into(), groups: Vec::new(), expires: None });
            }
            Some(Ok(_)) => return Err(Refusal::denied("wrong password")),
            Some(Err(why)) => why.as_str(),
            None => "unknown user",
        };
        // The same work as for some real user, always the same one, since hashes differ in cost.
        let hashes = Vec::from_iter(users.values().flatten());
        let [a, b, c, ..] = digest(&[user]);
        if let Some(at) = (u32::from_le_bytes([a, b, c, 0]) as usize).checked_rem(hashes.len()) {
            std::hint::black_box(hashes[at].matches(password));
        }
        Err(Refusal::denied(why))
    }

    pub(crate) fn hash_of(&self, user: &str) -> Option<String> {
        Some(self.users().ok()?.get(user)?.as_ref().ok()?.text.clone())
    }

    /// A file that exists but cannot be read, as when descriptors run out, has the users that it
    /// last had.
    pub(crate) fn has_user(&self, user: &str) -> bool {
        let is_missing = |error: &io::Error| error.kind() == ErrorKind::NotFound;
        let users = match self.users() {
            Ok(users) => users,
            Err(error) if error.downcast_ref().is_some_and(is_missing) => return false,
            Err(_) => self.loaded.locked().1.clone(),
        };
        users.get(user).is_some_and(Result::is_ok)
    }

    fn users(&self) -> Result<Arc<Users>> {
        self.load().with_context(|| format!("cannot read {}", self.path.display()))
    }

    fn load(&self) -> Result<Arc<Users>> {
        let mut loaded = self.loaded.locked();
        for _ in 0..4 {
            let file = fs::metadata(&self.path)?;
            if loaded.0 == Some(stamp(&file)) {
                break;
            }
            ensure!(file.is_file(), "it is not a regular file");
            ensure!(file.len() <= MAX_BYTES, "it is larger than {} MiB", MAX_BYTES >> 20);
            if let Ok(age) = file.modified()?.elapsed() {
                std::thread::sleep(SETTLING_TIME.saturating_sub(age));
            }
            let bytes = fs::read(&self.path)?;
            if stamp(&fs::metadata(&self.path)?) == stamp(&file) {
                *loaded = (Some(stamp(&file)), Arc::new(self.parse(&text::decode(&bytes)?)));
            }
        }
        Ok(loaded.1.clone())
    }

    /// A bad line is logged, without its text, and affects only its own user.
    fn parse(&self, text: &str) -> Users {
        let mut users = Users::new();
        for (index, line) in text.replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
            let line = line.trim();
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let report = |why: &str| {
                let why = format!("{}, line {}: {why}", self.path.display(), index + 1);
                tracing::warn!("{why}");
                why
            };
            let mut fields = line.split(':').map(str::trim);
            match (fields.next(), fields.next()) {
                (Some(user), Some(_)) if users.contains_key(user) => {
                    report("an earlier line has this user, so this one is ignored");
                }
                (Some(user), Some(hash)) => {
                    let why = "the hash is weak or malformed, so this user cannot sign in; set the \
                               password with `htpasswd -B`";
                    users.insert(user.into(), Hash::parse(hash).ok_or_else(|| report(why)));
                }
                _ => _ = report("it is not USER:HASH, and is ignored"),
            }
        }
        users
    }
}
