//! One entry of a roster. Only what passes here reaches `ssh`, and no error quotes a value.

use std::net::Ipv6Addr;
use std::num::NonZeroU16;
use std::path::Path;
use std::time::Duration;

use brine_common::arguments::names;
use brine_common::config::{OneOrMany, Seconds, Secret};
use brine_common::yaml::{Item, YamlError};
use brine_wire::value::Map;
use serde::Deserialize;
use serde::de::IgnoredAny;

const TIMEOUT: Seconds = Seconds::new(30);

/// The options of `ssh` that Brine sets, and must be able to rely on.
const OWN_OPTIONS: &str = "BatchMode ControlMaster ControlPath ControlPersist \
    ForkAfterAuthentication NoHostAuthenticationForLocalhost RemoteCommand RequestTTY SessionType \
    StdinNull";

const KEYS_ARE_CHECKED: &str = "host keys are always checked; add the host's key to a known_hosts \
    file, or trust the first one with StrictHostKeyChecking=accept-new";

pub(crate) struct SshHost {
    pub(crate) id: String,
    pub(crate) line: usize,
    pub(crate) address: String,
    /// Each is the value of one `-o`.
    pub(crate) options: Vec<String>,
    pub(crate) password: Option<Secret>,
    pub(crate) passphrase: Option<Secret>,
    /// Whom to become with `sudo`.
    pub(crate) sudo: Option<String>,
    /// How long it has to accept a connection, or to answer anything but a command.
    pub(crate) timeout: Duration,
    pub(crate) grains: Map,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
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
    // These serve the copy of itself that Salt puts on the host.
    thin_dir: Option<IgnoredAny>,
    minion_opts: Option<IgnoredAny>,
    mine_functions: Option<IgnoredAny>,
    tty: Option<IgnoredAny>,
}

/// The field that is wrong, and why.
type Refusal = (&'static str, String);

impl SshHost {
    /// Also gives the fields that have no effect. A relative `priv` starts from `folder`.
    pub(super) fn read(item: &Item, folder: &Path) -> Result<(Self, Vec<&'static str>), YamlError> {
        let written = Written::read(item)?;
        let unused = [
            ("thin_dir", written.thin_dir),
            ("minion_opts", written.minion_opts),
            ("mine_functions", written.mine_functions),
            ("tty", written.tty),
        ];
        let host = written.check(item, folder).map_err(|(field, why)| {
            let found = item.items().into_iter().flatten().find(|entry| entry.name() == field);
            fault(found.as_ref().unwrap_or(item), format!("{}.{field}: {why}", item.name()))
        })?;
        Ok((host, unused.into_iter().filter_map(|(name, given)| given.map(|_| name)).collect()))
    }
}

impl Written {
    fn read(item: &Item) -> Result<Self, YamlError> {
        let (id, fields) = (item.name(), names::<Self>());
        let Some(entries) = item.items() else {
            if fields.contains(&id) {
                return Err(fault(item, format!("`{id}` is a host's field; indent it under one")));
            }
            return Ok(Self { host: item.read()?, ..Self::default() });
        };
        // An unknown key with no value may be a piece of a password.
        let is_stray = |entry: &&Item| {
            !fields.contains(&entry.name()) && matches!(entry.read(), Ok(None::<IgnoredAny>))
        };
        match entries.iter().find(is_stray) {
            Some(entry) => Err(fault(entry, format!("{id}: expected `FIELD: VALUE`"))),
            None => item.read(),
        }
    }

    fn check(self, item: &Item, folder: &Path) -> Result<SshHost, Refusal> {
        let id = item.name().to_owned();
        let mut options = Vec::new();
        if let Some(user) = self.user {
            options.push(format!("User={}", user_name("user", user)?));
        }
        if let Some(port) = self.port {
            let refusal = |_| ("port", "expected a whole number from 1 to 65535".into());
            options.push(format!("Port={}", port.parse::<NonZeroU16>().map_err(refusal)?));
        }
        // By this word Salt means the keys of an agent.
        if let Some(key) = self.r#priv.filter(|key| key != "agent-forwarding") {
            options.push(identity_file(&key, folder)?);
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
        Ok(SshHost {
            address: address(self.host.as_deref().unwrap_or(&id))?,
            id,
            line: item.line(),
            options,
            password: secret("passwd", self.passwd)?,
            passphrase: secret("priv_passwd", self.priv_passwd)?,
            sudo,
            timeout: self.timeout.unwrap_or(TIMEOUT).0,
            grains,
        })
    }
}

fn fault(item: &Item, problem: String) -> YamlError {
    YamlError { line: item.line(), column: 1, problem }
}

/// Whether it is safe as an argument, and in the `%h` or `%r` of a `ProxyCommand`.
fn is_name(text: &str, also: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c) || also.contains(c);
    !text.is_empty() && !text.starts_with('-') && text.chars().all(is_plain)
}

fn address(text: &str) -> Result<String, Refusal> {
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    let (numbers, zone) = bare.split_once('%').unwrap_or((bare, "0"));
    if is_name(text, "") || numbers.parse::<Ipv6Addr>().is_ok() && is_name(zone, "") {
        return Ok(bare.to_owned());
    }
    Err(("host", "expected a name or an address alone; `user` and `port` are fields".into()))
}

fn user_name(field: &'static str, name: String) -> Result<String, Refusal> {
    let why = "a user's name has letters, digits and `._-@`, and does not start with `-`";
    if is_name(&name, "@") { Ok(name) } else { Err((field, why.into())) }
}

fn identity_file(key: &str, folder: &Path) -> Result<String, Refusal> {
    let path = if key.starts_with('~') { key.into() } else { folder.join(key) };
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
    if let Some(own) = OWN_OPTIONS.split(' ').find(|own| is(own)) {
        return Err(format!("Brine sets {own} itself; remove it"));
    }
    let mut words = value.split_whitespace().map(|word| word.trim_matches(['"', '\'']));
    let is_lax = |word: &str| !["yes", "true", "accept-new"].contains(&&*word.to_lowercase());
    let is_nowhere = |word: &str| word == "/dev/null" || word.eq_ignore_ascii_case("none");
    if is("StrictHostKeyChecking") && words.any(is_lax)
        || is("UserKnownHostsFile") && words.any(is_nowhere)
    {
        return Err(KEYS_ARE_CHECKED.into());
    }
    Ok(format!("{name}={value}"))
}

fn secret(field: &'static str, given: Option<Secret>) -> Result<Option<Secret>, Refusal> {
    let is_bad = |text: &str| text.starts_with("sdb://") || text.contains(['\n', '\r', '\0']);
    if given.as_ref().map(Secret::expose).is_some_and(is_bad) {
        return Err((
            field,
            "expected the password itself on one line; Brine has no sdb or gpg".into(),
        ));
    }
    Ok(given)
}
