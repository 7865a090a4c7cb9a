//! What `/etc/shadow` has of a user. Passwords and hashes reach programs by standard input alone.

use anyhow::{Context, Result, ensure};
use brine_common::config::Secret;
use brine_wire::value::Map;

use super::{AccountName, change};
use crate::functions::{Tool, Work};

/// The fields after the hash, in order: each one's name, and its flag of `chage`.
const AGES: [(&str, &str); 6] = [
    ("lstchg", "--lastday"),
    ("min", "--mindays"),
    ("max", "--maxdays"),
    ("warn", "--warndays"),
    ("inact", "--inactive"),
    ("expire", "--expiredate"),
];

pub(crate) struct Shadow {
    /// A `!` in front locks it.
    pub(crate) hash: Secret,
    /// In days. One that is not set is -1.
    pub(crate) ages: Map,
}

pub(crate) fn read(work: &Work, name: &AccountName) -> Result<Shadow> {
    let line = work.run(Tool::new("getent").args(["shadow", name]))?.stdout;
    let mut fields = line.split(':').skip(1);
    let hash = fields.next().with_context(|| format!("cannot read the shadow entry of {name}"))?;
    let ages = AGES.iter().zip(fields);
    let ages = ages.map(|((age, _), days)| (*age, days.parse().unwrap_or(-1_i64).into()));
    Ok(Shadow { hash: hash.to_owned().into(), ages: ages.collect() })
}

pub(crate) fn set_hash(work: &Work, name: &AccountName, hash: &Secret) -> Result<()> {
    let line = format!("{name}:{}\n", hash.expose());
    work.output(Tool::new("chpasswd").arg("--encrypted").stdin(line)).map(drop)
}

/// Unlike a new hash, it does not count as a change of the password.
pub(crate) fn set_lock(work: &Work, name: &AccountName, locked: bool) -> Result<()> {
    change(work, "usermod", &[if locked { "--lock" } else { "--unlock" }], name)
}

/// Sets those of the ages that `wanted` has.
pub(crate) fn set_ages(work: &Work, name: &AccountName, wanted: &Map) -> Result<()> {
    let flags = AGES.iter().filter_map(|(age, flag)| Some(format!("{flag}={}", wanted.get(age)?)));
    match &Vec::from_iter(flags)[..] {
        [] => Ok(()),
        flags => change(work, "chage", flags, name),
    }
}

/// SHA-crypt, with the method and salt of `old` if it has them, so that the same password gives
/// the same hash.
pub(crate) fn hash(work: &Work, password: &Secret, old: &str) -> Result<Secret> {
    let password = password.expose();
    // openssl would silently use a part of it.
    let is_whole = password.len() <= 255 && !password.contains(['\n', '\r', '\0']);
    ensure!(is_whole, "a `password` to hash must be one line of at most 255 bytes");
    let mut openssl = Tool::new("openssl").args(["passwd", "-stdin"]);
    openssl = match Vec::from_iter(old.trim_start_matches('!').split('$'))[..] {
        ["", method @ ("5" | "6"), salt, _] => openssl.args([&format!("-{method}"), "-salt", salt]),
        _ => openssl.arg("-6"),
    };
    Ok(work.output(openssl.stdin(format!("{password}\n")))?.into())
}
