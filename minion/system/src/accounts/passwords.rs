//! Reads and changes a user's `/etc/shadow` entry. Passwords and hashes are passed to programs only
//! on standard input.

use anyhow::{Context, Result, ensure};
use brine_runtime::config::Secret;
use brine_wire::value::Map;

use super::{AccountName, run_account_tool};
use crate::Exec;
use crate::command::SystemCommand;

/// The shadow fields after the hash, in order, each with its `chage` flag.
const AGES: [(&str, &str); 6] = [
    ("lstchg", "--lastday"),
    ("min", "--mindays"),
    ("max", "--maxdays"),
    ("warn", "--warndays"),
    ("inact", "--inactive"),
    ("expire", "--expiredate"),
];

pub struct Shadow {
    /// A leading `!` means that the password is locked.
    pub hash: Secret,
    /// The password aging fields, in days. An unset field is -1.
    pub ages: Map,
}

pub fn read(ctx: &dyn Exec, name: &AccountName) -> Result<Shadow> {
    let line = ctx.run(SystemCommand::new("getent").args(["shadow", name]))?.stdout;
    let mut fields = line.split(':').skip(1);
    let hash = fields.next().with_context(|| format!("cannot read the shadow entry of {name}"))?;
    let ages = AGES.iter().zip(fields);
    let ages = ages.map(|((age, _), days)| (*age, days.parse().unwrap_or(-1_i64).into()));
    Ok(Shadow { hash: hash.to_owned().into(), ages: ages.collect() })
}

pub fn set_hash(ctx: &dyn Exec, name: &AccountName, hash: &Secret) -> Result<()> {
    let line = format!("{name}:{}\n", hash.expose());
    ctx.output(SystemCommand::new("chpasswd").arg("--encrypted").stdin(line)).map(drop)
}

/// Locks or unlocks the password. Unlike setting a hash, this does not count as a password change.
pub fn set_lock(ctx: &dyn Exec, name: &AccountName, locked: bool) -> Result<()> {
    run_account_tool(ctx, "usermod", &[if locked { "--lock" } else { "--unlock" }], name)
}

/// Sets the aging fields that are present in `wanted`.
pub fn set_ages(ctx: &dyn Exec, name: &AccountName, wanted: &Map) -> Result<()> {
    let flags = AGES.iter().filter_map(|(age, flag)| Some(format!("{flag}={}", wanted.get(age)?)));
    match &Vec::from_iter(flags)[..] {
        [] => Ok(()),
        flags => run_account_tool(ctx, "chage", flags, name),
    }
}

/// Hashes a password with SHA-crypt. The method and salt of `old` are reused if it has them, so
/// that the same password gives the same hash.
pub fn hash(ctx: &dyn Exec, password: &Secret, old: &str) -> Result<Secret> {
    let password = password.expose();
    // openssl would silently truncate such a password.
    let is_valid = password.len() <= 255 && !password.contains(['\n', '\r', '\0']);
    ensure!(is_valid, "a `password` to hash must be one line of at most 255 bytes");
    let mut openssl = SystemCommand::new("openssl").args(["passwd", "-stdin"]);
    openssl = match Vec::from_iter(old.trim_start_matches('!').split('$'))[..] {
        ["", method @ ("5" | "6"), salt, _] => openssl.args([&format!("-{method}"), "-salt", salt]),
        _ => openssl.arg("-6"),
    };
    Ok(ctx.output(openssl.stdin(format!("{password}\n")))?.into())
}
