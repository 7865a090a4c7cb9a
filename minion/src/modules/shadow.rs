//! `shadow.*`: users' passwords and their aging.

use anyhow::Result;
use brine_runtime::config::Secret;
use brine_system::accounts::passwords::{self, Method};
use brine_system::accounts::{AccountName, Field, names};
use brine_wire::value::{Map, Value};

use crate::exec::{BlockingContext, functions};

functions! {
    /// Returns a user's shadow entry, with the password's hash. The fields are empty if there is none.
    "shadow.info"(ctx, name: AccountName) {
        passwords::info(ctx, &name)
    }

    /// Lists the users that have a shadow entry.
    "shadow.list_users"(ctx) {
        names(ctx, "shadow")
    }

    /// Returns the hash of an account that has no password yet.
    async "shadow.default_hash"(_) {
        Ok("!")
    }

    /// Hashes a password with sha512, sha256 or md5, and a random salt unless one is given.
    "shadow.gen_password"(ctx, password: Secret, crypt_salt: Option<Field>, algorithm: Option<Method>) {
        let salt = crypt_salt.as_deref().filter(|salt| !salt.is_empty());
        Ok(passwords::crypt(ctx, &password, algorithm.unwrap_or_default(), salt)?.expose().to_owned())
    }

    /// Sets the hash of a user's password. `use_usermod` makes no difference.
    "shadow.set_password"(
        ctx,
        name: AccountName,
        password: Secret,
        #[serde(rename = "use_usermod")] _use_usermod: Option<bool>,
    ) {
        passwords::set_hash(ctx, &name, &password).map(|()| true)
    }

    /// Empties a user's password.
    "shadow.del_password"(ctx, name: AccountName) {
        passwords::set_hash(ctx, &name, &String::new().into()).map(|()| true)
    }

    /// Locks a user's password.
    "shadow.lock_password"(ctx, name: AccountName) {
        set_lock(ctx, &name, true)
    }

    /// Unlocks a user's password. It returns False for an account that has none.
    "shadow.unlock_password"(ctx, name: AccountName) {
        set_lock(ctx, &name, false)
    }

    /// Sets the day of the last password change, as days since 1970 or as YYYY-MM-DD.
    "shadow.set_date"(ctx, name: AccountName, date: Field) {
        set_age(ctx, &name, "lstchg", date.to_string().into())
    }

    /// Sets the day on which the account expires, as days since 1970 or as YYYY-MM-DD. -1 is never.
    "shadow.set_expire"(ctx, name: AccountName, expire: Field) {
        set_age(ctx, &name, "expire", expire.to_string().into())
    }

    /// Sets the days that must pass between two password changes.
    "shadow.set_mindays"(ctx, name: AccountName, mindays: i64) {
        set_age(ctx, &name, "min", mindays.into())
    }

    /// Sets the days after which the password expires.
    "shadow.set_maxdays"(ctx, name: AccountName, maxdays: i64) {
        set_age(ctx, &name, "max", maxdays.into())
    }

    /// Sets the days of warning before the password expires.
    "shadow.set_warndays"(ctx, name: AccountName, warndays: i64) {
        set_age(ctx, &name, "warn", warndays.into())
    }

    /// Sets the days for which an expired password can still be changed.
    "shadow.set_inactdays"(ctx, name: AccountName, inactdays: i64) {
        set_age(ctx, &name, "inact", inactdays.into())
    }
}

fn set_age(ctx: &BlockingContext, name: &AccountName, age: &str, value: Value) -> Result<bool> {
    passwords::set_ages(ctx, name, &Map::from_iter([(age, value)])).map(|()| true)
}

/// Returns whether the password ends up as `locked` asks.
fn set_lock(ctx: &BlockingContext, name: &AccountName, locked: bool) -> Result<bool> {
    let hash = passwords::read(ctx, name)?.hash;
    let is_done = |hash: &Secret| hash.expose().starts_with('!') == locked;
    // Unlocking a lone `!` would allow login without a password.
    if !is_done(&hash) && (locked || !hash.expose().trim_matches('!').is_empty()) {
        passwords::set_lock(ctx, name, locked)?;
    }
    Ok(is_done(&passwords::read(ctx, name)?.hash))
}
