//! `ssh.*`

use std::path::Path;

use anyhow::Result;
use brine_runtime::python;
use brine_runtime::yaml::OneOrMany;
use brine_system::accounts;
use brine_system::filesystem::{AbsolutePath, Algorithm};
use brine_system::line_file::{Change, Line};
use brine_system::ssh;
use brine_system::ssh::authorized_keys::{AuthorizedKeys, Entry, Options, blob_of};
use brine_system::ssh::key::KeyType;
use brine_system::ssh::known_hosts::{Host, HostName, KnownHosts, describe};
use brine_wire::value::{Map, Value, json};

use crate::exec::{BlockingContext, functions};

// Salt's `cache_keys` has no effect, and `fingerprint_hash_type` has none where no fingerprint is
// given or returned. They are declared for their positions.
functions! {
    /// Returns a user's authorized keys. For a list of users, or by default all, it is a map by user.
    "ssh.auth_keys"(
        ctx,
        #[serde(default)] user: Value,
        config: Option<String>,
        fingerprint_hash_type: Option<Algorithm>,
    ) {
        let mut all = Map::new();
        for name in users(ctx, &user)? {
            let keys = AuthorizedKeys::open(ctx, &name, config.as_deref())?;
            if python::is_true(&user) && !user.is_array() {
                return Ok(keys.describe(fingerprint_hash_type));
            } else if keys.exists() {
                all.insert(name, keys.describe(fingerprint_hash_type).into());
            }
        }
        Ok(all)
    }

    /// Returns what an authorized key needs: `add`, `update`, or nothing, which is `exists`.
    "ssh.check_key"(
        ctx,
        user: String,
        key: String,
        enc: Option<KeyType>,
        comment: Option<Line>,
        #[serde(default)] options: Options,
        config: Option<String>,
        #[serde(rename = "cache_keys")] _cache_keys: Option<Value>,
        #[serde(rename = "fingerprint_hash_type")] _hash: Option<Algorithm>,
    ) {
        let entry = Entry::new(&key, enc.as_ref(), comment.as_ref(), &options)?;
        Ok(need(AuthorizedKeys::open(ctx, &user, config.as_deref())?.set(&entry)))
    }

    /// As `ssh.check_key`, for each key in a file.
    "ssh.check_key_file"(
        ctx,
        user: String,
        source: String,
        config: Option<String>,
        saltenv: Option<String>,
        #[serde(rename = "fingerprint_hash_type")] _hash: Option<Algorithm>,
    ) {
        let entries = Entry::all_in(ctx, &source, saltenv.as_deref(), &Options::default())?;
        let changes = AuthorizedKeys::open(ctx, &user, config.as_deref())?.set_all(&entries);
        Ok(Value::from_iter(changes.into_iter().map(|(blob, change)| (blob, need(change)))))
    }

    /// Adds or changes an authorized key, and returns `new`, `replace` or `no change`.
    "ssh.set_auth_key"(
        ctx,
        user: String,
        key: String,
        enc: Option<KeyType>,
        comment: Option<Line>,
        #[serde(default)] options: Options,
        config: Option<String>,
        #[serde(rename = "cache_keys")] _cache_keys: Option<Value>,
        #[serde(rename = "fingerprint_hash_type")] _hash: Option<Algorithm>,
    ) {
        authorize(ctx, &user, config, &[Entry::new(&key, enc.as_ref(), comment.as_ref(), &options)?])
    }

    /// As `ssh.set_auth_key`, for all keys in a file.
    "ssh.set_auth_key_from_file"(
        ctx,
        user: String,
        source: String,
        config: Option<String>,
        saltenv: Option<String>,
        #[serde(rename = "fingerprint_hash_type")] _hash: Option<Algorithm>,
        #[serde(default)] options: Options,
    ) {
        authorize(ctx, &user, config, &Entry::all_in(ctx, &source, saltenv.as_deref(), &options)?)
    }

    /// Removes an authorized key, and returns `Key removed` or `Key not present`.
    "ssh.rm_auth_key"(
        ctx,
        user: String,
        key: String,
        config: Option<String>,
        #[serde(rename = "fingerprint_hash_type")] _hash: Option<Algorithm>,
    ) {
        revoke(ctx, &user, config, vec![blob_of(&key)])
    }

    /// As `ssh.rm_auth_key`, for all keys in a file.
    "ssh.rm_auth_key_from_file"(
        ctx,
        user: String,
        source: String,
        config: Option<String>,
        saltenv: Option<String>,
        #[serde(rename = "fingerprint_hash_type")] _hash: Option<Algorithm>,
    ) {
        let entries = Entry::all_in(ctx, &source, saltenv.as_deref(), &Options::default())?;
        revoke(ctx, &user, config, entries.into_iter().map(|entry| entry.key.blob).collect())
    }

    /// Returns a host's keys from a known_hosts file, or None.
    "ssh.get_known_host_entries"(
        ctx,
        #[serde(default)] user: Value,
        hostname: HostName,
        config: Option<String>,
        port: Option<u16>,
        fingerprint_hash_type: Option<Algorithm>,
    ) {
        let user = python::is_true(&user).then(|| python::text(&user));
        let known = KnownHosts::open(ctx, user.as_deref(), config.as_deref())?;
        Ok(describe(&known.entries(&Host::new(&hostname, port)), fingerprint_hash_type))
    }

    /// Asks a host for its keys, and returns them or None.
    "ssh.recv_known_host_entries"(
        ctx,
        hostname: HostName,
        enc: Option<KeyType>,
        port: Option<u16>,
        hash_known_hosts: Option<bool>,
        timeout: Option<u32>,
        fingerprint_hash_type: Option<Algorithm>,
    ) {
        let (kind, is_hashed) = (enc.as_ref(), hash_known_hosts.unwrap_or(true));
        let host = Host { kind, is_hashed, timeout, ..Host::new(&hostname, port) };
        Ok(describe(&host.scan(ctx)?, fingerprint_hash_type))
    }

    /// Returns what a known host needs: `add`, `update`, or nothing, which is `exists`.
    "ssh.check_known_host"(
        ctx,
        user: Option<String>,
        hostname: HostName,
        key: Option<String>,
        fingerprint: Option<String>,
        config: Option<String>,
        port: Option<u16>,
        fingerprint_hash_type: Option<Algorithm>,
    ) {
        let host = Host {
            key: key.as_deref(),
            fingerprint: fingerprint.as_deref(),
            fingerprint_hash: fingerprint_hash_type,
            ..Host::new(&hostname, port)
        };
        let known = KnownHosts::open(ctx, user.as_deref(), config.as_deref())?;
        let change = if known.entries(&host).is_empty() { Change::Add } else { Change::Update };
        Ok(need(if known.has(&host) { Change::None } else { change }))
    }

    /// Stores a host's key in a known_hosts file. Without `key`, it asks the host.
    "ssh.set_known_host"(
        ctx,
        user: Option<String>,
        hostname: HostName,
        fingerprint: Option<String>,
        key: Option<String>,
        port: Option<u16>,
        enc: Option<KeyType>,
        config: Option<String>,
        hash_known_hosts: Option<bool>,
        timeout: Option<u32>,
        fingerprint_hash_type: Option<Algorithm>,
    ) {
        let host = Host {
            kind: enc.as_ref(),
            key: key.as_deref(),
            fingerprint: fingerprint.as_deref(),
            fingerprint_hash: fingerprint_hash_type,
            is_hashed: hash_known_hosts.unwrap_or(true),
            timeout,
            ..Host::new(&hostname, port)
        };
        host.check()?;
        let mut known = KnownHosts::open(ctx, user.as_deref(), config.as_deref())?;
        let old = known.entries(&host);
        let Some(new) = known.set(ctx, &host)? else {
            let keys = Vec::from_iter(old.iter().map(|entry| &entry.key.blob));
            return Ok(json!({"status": "exists", "keys": keys}));
        };
        let [old, new] = [old, new].map(|entries| describe(&entries, fingerprint_hash_type));
        known.save(ctx).map(|()| json!({"status": "updated", "old": old, "new": new}))
    }

    /// Removes a host from a known_hosts file.
    "ssh.rm_known_host"(
        ctx,
        user: Option<String>,
        hostname: HostName,
        config: Option<String>,
        port: Option<u16>,
    ) {
        let mut known = KnownHosts::open(ctx, user.as_deref(), config.as_deref())?;
        known.remove(&Host::new(&hostname, port));
        let comment = format!("Host {hostname} is not in the file");
        known.save(ctx).map(|()| json!({"status": "removed", "comment": comment}))
    }

    /// Hashes the names in a known_hosts file.
    "ssh.hash_known_hosts"(ctx, user: Option<String>, config: Option<String>) {
        let mut known = KnownHosts::open(ctx, user.as_deref(), config.as_deref())?;
        known.hash_names();
        known.save(ctx).map(|()| json!({"status": "updated", "comment": "The names are hashed"}))
    }

    /// Returns this host's keys, including the private ones unless private=False.
    "ssh.host_keys"(_, keydir: Option<AbsolutePath>, private: Option<bool>, certs: Option<bool>) {
        let directory = keydir.as_deref().unwrap_or(Path::new("/etc/ssh"));
        ssh::host_keys(directory, private.unwrap_or(true), certs.unwrap_or(true))
    }

    /// Returns the key files of some or all users, including the private ones unless prvfile=False.
    "ssh.user_keys"(
        ctx,
        #[serde(default)] user: Value,
        #[serde(default)] pubfile: Value,
        #[serde(default)] prvfile: Value,
    ) {
        let files = [key_files(&pubfile, ".pub"), key_files(&prvfile, "")].concat();
        let mut all = Map::new();
        for name in users(ctx, &user)? {
            let keys = ssh::user_keys(&name, &files)?;
            if !keys.is_empty() {
                all.insert(name, keys.into());
            }
        }
        Ok(all)
    }
}

/// The users that an argument names. The default is all of them.
fn users(ctx: &BlockingContext, given: &Value) -> Result<Vec<String>> {
    match python::is_true(given) {
        true => brine_runtime::yaml::convert::<OneOrMany<String>>(given).map(|names| names.0),
        false => accounts::names(ctx, "passwd"),
    }
}

fn key_files(given: &Value, suffix: &str) -> Vec<String> {
    match given {
        Value::Bool(false) => Vec::new(),
        Value::String(name) => vec![name.clone()],
        _ => ["rsa", "dsa", "ecdsa", "ed25519"].map(|kind| format!("id_{kind}{suffix}")).into(),
    }
}

fn need(change: Change) -> &'static str {
    match change {
        Change::None => "exists",
        Change::Add => "add",
        Change::Update => "update",
    }
}

fn authorize(
    ctx: &BlockingContext,
    user: &str,
    config: Option<String>,
    entries: &[Entry],
) -> Result<&'static str> {
    let mut keys = AuthorizedKeys::open(ctx, user, config.as_deref())?;
    let result = match keys.set_all(entries).into_iter().map(|(_, change)| change).max() {
        None | Some(Change::None) => "no change",
        Some(Change::Add) => "new",
        Some(Change::Update) => "replace",
    };
    keys.save(ctx).map(|()| result)
}

fn revoke(
    ctx: &BlockingContext,
    user: &str,
    config: Option<String>,
    mut blobs: Vec<String>,
) -> Result<&'static str> {
    let mut keys = AuthorizedKeys::open(ctx, user, config.as_deref())?;
    blobs.retain(|blob| keys.remove(blob));
    if blobs.is_empty() { Ok("Key not present") } else { keys.save(ctx).map(|()| "Key removed") }
}
