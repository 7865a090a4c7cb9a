//! Parses and validates one roster entry. Only validated values reach `ssh`, and no error quotes a
//! value.

use std::net::Ipv6Addr;
use std::num::NonZeroU16;
use std::path::Path;
use std::time::Duration;

use brine_runtime::arguments::names;
use brine_runtime::config::{OneOrMany, Seconds, Secret};
use brine_runtime::yaml::{Item, YamlError};
use brine_wire::value::Map;
use serde::Deserialize;
use serde::de::IgnoredAny;

const DEFAULT_TIMEOUT: Seconds = Seconds::new(30);

/// The `ssh` options that Brine depends on, which a roster may not set.
const RESERVED_OPTIONS: &str = "BatchMode ControlMaster ControlPath ControlPersist \
    ForkAfterAuthentication NoHostAuthenticationForLocalhost RemoteCommand RequestTTY SessionType \
    StdinNull";

const KEYS_ARE_CHECKED: &str = "host keys are always checked; add the host's key to a known_hosts \
    file, or trust the first one with StrictHostKeyChecking=accept-new";

pub(crate) struct SshHost {
    pub(crate) id: String,
    pub(crate) line: usize,
    pub(crate) address: String,
    /// The values to pass with `-o`.
    pub(crate) options: Vec<String>,
    pub(crate) password: Option<Secret>,
    pub(crate) passphrase: Option<Secret>,
    /// The user to switch to with `sudo`.
    pub(crate) sudo: Option<String>,
    /// The timeout for connecting and for Brine's own requests. It does not apply to users'
    /// commands.
    pub(crate) timeout: Duration,
    pub(crate) grains: Map,
    /// The directory on the host under which the agent is kept.
    pub(crate) thin_dir: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct RawHost {
    host: Option<String>,
    user: Option<String>,
    port: Option<String>,
    passwd: Option<Secret>,
    r#priv: Option<String>,
    priv_passwd: Option<Secret>,
    identities_only: Option<bool>,
    sudo: Option<bool>,
    sudo_user: Option<String>,
    timeout: Option<Seconds>,
    ssh_options: Option<OneOrMany<String>>,
    grains: Option<Map>,
    thin_dir: Option<String>,
    // Accepted but ignored: they configure the copy of itself that Salt deploys to the host.
    minion_opts: Option<IgnoredAny>,
    mine_functions: Option<IgnoredAny>,
    tty: Option<IgnoredAny>,
}

/// The name of an invalid field, and the reason.
type FieldError = (&'static str, String);

impl SshHost {
    /// Parses an entry, and also returns the fields that have no effect. A relative `priv` is
    /// resolved against `dir`.
    pub(super) fn read(item: &Item, dir: &Path) -> Result<(Self, Vec<&'static str>), YamlError> {
        let raw = RawHost::read(item)?;
        let unused = [
            ("minion_opts", raw.minion_opts),
            ("mine_functions", raw.mine_functions),
            ("tty", raw.tty),
        ];
        let host = raw.check(item, dir).map_err(|(field, why)| {
            let found = item.items().into_iter().flatten().find(|entry| entry.name() == field);
            yaml_error(found.as_ref().unwrap_or(item), format!("{}.{field}: {why}", item.name()))
        })?;
        Ok((host, unused.into_iter().filter_map(|(name, given)| given.map(|_| name)).collect()))
    }
}

impl RawHost {
    fn read(item: &Item) -> Result<Self, YamlError> {
        let (id, fields) = (item.name(), names::<Self>());
        let Some(entries) = item.items() else {
            if fields.contains(&id) {
                return Err(yaml_error(
                    item,
                    format!("`{id}` is a host's field; indent it under one"),
                ));
            }
            return Ok(Self { host: item.read()?, ..Self::default() });
        };
        // An unknown key with no value may be part of a password, so the error must not quote it.
        let is_stray = |entry: &&Item| {
            !fields.contains(&entry.name()) && matches!(entry.read(), Ok(None::<IgnoredAny>))
        };
        match entries.iter().find(is_stray) {
            Some(entry) => Err(yaml_error(entry, format!("{id}: expected `FIELD: VALUE`"))),
            None => item.read(),
        }
    }

    fn check(self, item: &Item, dir: &Path) -> Result<SshHost, FieldError> {
        let id = item.name().to_owned();
        let mut options = Vec::new();
        if let Some(user) = self.user {
            options.push(format!("User={}", user_name("user", user)?));
        }
        if let Some(port) = self.port {
            let invalid = |_| ("port", "expected a whole number from 1 to 65535".into());
            options.push(format!("Port={}", port.parse::<NonZeroU16>().map_err(invalid)?));
        }
        // In Salt, this value means to use the keys of an ssh agent.
        if let Some(key) = self.r#priv.filter(|key| key != "agent-forwarding") {
            options.push(identity_file(&key, dir)?);
        }
        if self.identities_only == Some(true) {
            options.push("IdentitiesOnly=yes".into());
        }
        for option in self.ssh_options.unwrap_or_default().0 {
            options.push(checked_option(&option).map_err(|why| ("ssh_options", why))?);
        }
        let sudo = match (self.sudo.unwrap_or(false), self.sudo_user) {
            (true, user) => Some(user_name("sudo_user", user.unwrap_or("root".into()))?),
            (false, None) => None,
            (false, Some(_)) => return Err(("sudo_user", "it needs `sudo: true`".into())),
        };
        let grains = self.grains.unwrap_or_default();
        if let Some(name) = ["passwd", "priv_passwd"].iter().find(|&&key| grains.contains_key(key))
        {
            return Err(("grains", format!("masters see grains; move `{name}` out of them")));
        }
        if self.thin_dir.as_ref().is_some_and(|it| it.contains(char::is_control)) {
            return Err(("thin_dir", "it has a control character".into()));
        }
        Ok(SshHost {
            thin_dir: self.thin_dir,
            address: address(self.host.as_deref().unwrap_or(&id))?,
            id,
            line: item.line(),
            options,
            password: secret("passwd", self.passwd)?,
            passphrase: secret("priv_passwd", self.priv_passwd)?,
            sudo,
            timeout: self.timeout.unwrap_or(DEFAULT_TIMEOUT).0,
            grains,
        })
    }
}

fn yaml_error(item: &Item, problem: String) -> YamlError {
    YamlError { line: item.line(), column: 1, problem }
}

/// Whether `text` is safe as an argument, and as the `%h` or `%r` of a `ProxyCommand`.
fn is_safe_name(text: &str, extra_chars: &str) -> bool {
    let is_plain =
        |c: char| c.is_ascii_alphanumeric() || "._-".contains(c) || extra_chars.contains(c);
    !text.is_empty() && !text.starts_with('-') && text.chars().all(is_plain)
}

fn address(text: &str) -> Result<String, FieldError> {
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    let (numbers, zone) = bare.split_once('%').unwrap_or((bare, "0"));
    if is_safe_name(text, "") || numbers.parse::<Ipv6Addr>().is_ok() && is_safe_name(zone, "") {
        return Ok(bare.to_owned());
    }
    Err(("host", "expected a name or an address alone; `user` and `port` are fields".into()))
}

fn user_name(field: &'static str, name: String) -> Result<String, FieldError> {
    let why = "a user's name has letters, digits and `._-@`, and does not start with `-`";
    if is_safe_name(&name, "@") { Ok(name) } else { Err((field, why.into())) }
}

fn identity_file(key: &str, dir: &Path) -> Result<String, FieldError> {
    let path = if key.starts_with('~') { key.into() } else { dir.join(key) };
    let path = path.to_string_lossy();
    if key.is_empty() || path.contains("${") || path.contains(|c| "\"\\".contains(c) || c < ' ') {
        return Err(("priv", "expected the path of a key, without `\"`, `\\` or `${`".into()));
    }
    Ok(format!("IdentityFile=\"{}\"", path.replace('%', "%%")))
}

fn checked_option(option: &str) -> Result<String, String> {
    let (name, value) = option.trim().split_once(['=', ' ', '\t']).unwrap_or_default();
    let value = value.trim_start_matches(['=', ' ', '\t']);
    let is_word = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric());
    if !is_word || value.is_empty() || value.contains(char::is_control) {
        return Err("write each as Name=value".into());
    }
    let is = |known: &str| name.eq_ignore_ascii_case(known);
    if let Some(reserved) = RESERVED_OPTIONS.split(' ').find(|reserved| is(reserved)) {
        return Err(format!("Brine sets {reserved} itself; remove it"));
    }
    let mut words = value.split_whitespace().map(|word| word.trim_matches(['"', '\'']));
    let is_lax = |word: &str| !["yes", "true", "accept-new"].contains(&&*word.to_lowercase());
    let is_null_file = |word: &str| word == "/dev/null" || word.eq_ignore_ascii_case("none");
    if is("StrictHostKeyChecking") && words.any(is_lax)
        || is("UserKnownHostsFile") && words.any(is_null_file)
    {
        return Err(KEYS_ARE_CHECKED.into());
    }
    Ok(format!("{name}={value}"))
}

fn secret(field: &'static str, given: Option<Secret>) -> Result<Option<Secret>, FieldError> {
    let is_bad = |text: &str| text.starts_with("sdb://") || text.contains(['\n', '\r', '\0']);
    if given.as_ref().map(Secret::expose).is_some_and(is_bad) {
        return Err((
            field,
            "expected the password itself on one line; Brine has no sdb or gpg".into(),
        ));
    }
    Ok(given)
}
