//! Reads and changes a user's `/etc/shadow` entry. Passwords and hashes are passed to programs only
//! on standard input.

use anyhow::{Context, Result, ensure};
use brine_runtime::config::Secret;
use brine_runtime::python;
use brine_wire::value::Map;
use serde::Deserialize;

use super::{AccountName, check_field, run_account_tool};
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
    find(ctx, name)?.with_context(|| format!("cannot read the shadow entry of {name}"))
}

/// `None` if there is no entry, or this process may not read it.
pub fn find(ctx: &dyn Exec, name: &AccountName) -> Result<Option<Shadow>> {
    let line = ctx.run(SystemCommand::new("getent").args(["shadow", name]))?.stdout;
    let mut fields = line.split(':').skip(1);
    let Some(hash) = fields.next() else { return Ok(None) };
    let ages = AGES.iter().zip(fields);
    let ages = ages.map(|((age, _), days)| (*age, days.parse().unwrap_or(-1_i64).into()));
    Ok(Some(Shadow { hash: hash.to_owned().into(), ages: ages.collect() }))
}

/// The result of `shadow.info`. As in Salt, every field is empty if there is no entry.
pub fn info(ctx: &dyn Exec, name: &AccountName) -> Result<Map> {
    let Some(Shadow { hash, ages }) = find(ctx, name)? else {
        let fields = ["name", "passwd"].into_iter().chain(AGES.map(|(age, _)| age));
        return Ok(fields.map(|field| (field, "".into())).collect());
    };
    let mut all =
        Map::from_iter([("name", name.to_string().into()), ("passwd", hash.expose().into())]);
    all.extend(ages);
    Ok(all)
}

pub fn set_hash(ctx: &dyn Exec, name: &AccountName, hash: &Secret) -> Result<()> {
    check_field(hash.expose()).context("the password's hash")?;
    let line = format!("{name}:{}\n", hash.expose());
    ctx.output(SystemCommand::new("chpasswd").arg("--encrypted").stdin(line)).map(drop)
}

/// Locks or unlocks the password. Unlike setting a hash, this does not count as a password change.
pub fn set_lock(ctx: &dyn Exec, name: &AccountName, locked: bool) -> Result<()> {
    run_account_tool(ctx, "usermod", &[if locked { "--lock" } else { "--unlock" }], name)
}

/// Sets the aging fields that are present in `wanted`.
pub fn set_ages(ctx: &dyn Exec, name: &AccountName, wanted: &Map) -> Result<()> {
    let flags = AGES
        .iter()
        .filter_map(|(age, flag)| Some(format!("{flag}={}", python::text(wanted.get(age)?))));
    match &Vec::from_iter(flags)[..] {
        [] => Ok(()),
        flags => run_account_tool(ctx, "chage", flags, name),
    }
}

/// A method of crypt(3).
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    Md5,
    Sha256,
    #[default]
    Sha512,
}

/// Hashes a password with SHA-crypt. The method and salt of `old` are reused if it has them, so
/// that the same password gives the same hash.
pub fn hash(ctx: &dyn Exec, password: &Secret, old: &str) -> Result<Secret> {
    match Vec::from_iter(old.trim_start_matches('!').split('$'))[..] {
        ["", "5", salt, _] => crypt(ctx, password, Method::Sha256, Some(salt)),
        ["", "6", salt, _] => crypt(ctx, password, Method::Sha512, Some(salt)),
        _ => crypt(ctx, password, Method::Sha512, None),
    }
}

/// Hashes a password. Without `salt`, a random one is used.
pub fn crypt(
    ctx: &dyn Exec,
    password: &Secret,
    method: Method,
    salt: Option<&str>,
) -> Result<Secret> {
    let password = password.expose();
    // openssl would silently truncate such a password.
    let is_valid = (1..=255).contains(&password.len()) && !password.contains(['\n', '\r', '\0']);
    ensure!(is_valid, "a `password` to hash must be one line of at most 255 bytes, and not empty");
    let flag = match method {
        Method::Md5 => "-1",
        Method::Sha256 => "-5",
        Method::Sha512 => "-6",
    };
    let openssl = SystemCommand::new("openssl").args(["passwd", "-stdin", flag]);
    let openssl = openssl.args(salt.into_iter().flat_map(|salt| ["-salt", salt]));
    Ok(ctx.output(openssl.stdin(format!("{password}\n")))?.into())
}
