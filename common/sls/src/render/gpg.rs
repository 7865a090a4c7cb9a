//! The `gpg` renderer, which decrypts each PGP message with the `gpg` program.

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::locked::Locked;
use brine_runtime::process::{self, CaptureError, Limits, Output};
use brine_wire::value::Value;

use crate::tree::MAX_BYTES;

const BEGIN: &str = "-----BEGIN PGP MESSAGE-----";
const END: &str = "-----END PGP MESSAGE-----";

const TIMEOUT: Duration = Duration::from_secs(20);

/// Room for gpg's status lines beside the plaintext.
const MAX_STATUS_BYTES: usize = 1 << 20;

/// Clones share an in-memory cache of plaintexts, so a message costs one process, not one per
/// minion.
#[derive(Clone)]
pub struct Gpg {
    keys: PathBuf,
    cache: Arc<Mutex<HashMap<String, String>>>,
}

impl Gpg {
    /// `keys` is gpg's home directory.
    pub fn new(keys: PathBuf) -> Self {
        Self { keys, cache: Arc::default() }
    }

    /// Decrypts every message in `value`, and adds each plaintext to `secrets`.
    pub fn decrypt_data(&self, value: &mut Value, secrets: &mut Vec<String>) -> Result<()> {
        match value {
            Value::String(text) if text.contains(BEGIN) => {
                *text = self.decrypt_text(text, secrets)?
            }
            Value::Array(members) => {
                members.iter_mut().try_for_each(|member| self.decrypt_data(member, secrets))?
            }
            Value::Object(entries) => {
                for (key, value) in entries {
                    self.decrypt_data(value, secrets).with_context(|| format!("under `{key}`"))?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// As in Salt, the newlines at the end are dropped: a block scalar and `echo` each add one.
    pub(super) fn decrypt_text(&self, text: &str, secrets: &mut Vec<String>) -> Result<String> {
        let (mut plain, mut rest) = (String::new(), text);
        while let Some(start) = rest.find(BEGIN) {
            let length = rest[start..].find(END).context("a PGP message has no end")? + END.len();
            plain.push_str(&rest[..start]);
            let secret = self.decrypt(&rest[start..start + length])?;
            plain.push_str(&secret);
            secrets.push(secret.trim_end_matches('\n').into());
            ensure!(plain.len() <= MAX_BYTES, "it decrypts to more than the limit of 64 MiB");
            rest = &rest[start + length..];
        }
        if !text.contains(BEGIN) {
            return Ok(text.into());
        }
        Ok((plain + rest).trim_end_matches('\n').into())
    }

    fn decrypt(&self, message: &str) -> Result<String> {
        let known = || self.cache.locked();
        if let Some(plain) = known().get(message) {
            return Ok(plain.clone());
        }
        let lines = message.replace("\\n", "\n");
        let plain =
            self.run(&String::from_iter(lines.lines().flat_map(|line| [line.trim(), "\n"])))?;
        known().insert(message.to_owned(), plain.clone());
        Ok(plain)
    }

    fn run(&self, message: &str) -> Result<String> {
        let keys = self.keys.display();
        ensure!(self.keys.is_dir(), "there is no key directory at {keys} (the setting gpg_keydir)");
        let mut gpg = Command::new("gpg");
        gpg.args(["--batch", "--no-tty", "--quiet", "--disable-dirmngr", "--skip-verify"]);
        gpg.args(["--status-fd=2", "--decrypt", "--homedir"]).arg(&self.keys);
        let limits = Limits {
            timeout: Some(TIMEOUT),
            max_bytes: MAX_BYTES + MAX_STATUS_BYTES,
            ..Limits::default()
        };
        let Output { status, stdout: plain, stderr } =
            match process::run_blocking(gpg, message.into(), &limits) {
                Err(CaptureError::Spawn { source, .. }) => {
                    Err(source).context("cannot run the program gpg")?
                }
                Err(CaptureError::TooMuchOutput) => {
                    bail!("it decrypts to more than the limit of 64 MiB")
                }
                output => output?,
            };
        let exit =
            status.with_context(|| format!("gpg did not answer in {} s", TIMEOUT.as_secs()))?;
        ensure!(
            exit.success() || exit.code().is_some() && decryption_succeeded(&stderr),
            "gpg cannot decrypt a message with the keys in {keys}"
        );
        String::from_utf8(plain).ok().context("a decrypted message is not UTF-8")
    }
}

/// Reads gpg's status lines. The exit status is not enough: it is also 2 after harmless
/// errors, such as trying the wrong key for a hidden recipient.
fn decryption_succeeded(status: &[u8]) -> bool {
    const SUCCESS: [&str; 4] =
        ["BEGIN_DECRYPTION", "PLAINTEXT", "DECRYPTION_OKAY", "END_DECRYPTION"];
    const ERRORS: [&str; 6] = [
        "BADARMOR",
        "BADMDC",
        "DECRYPTION_FAILED",
        "NODATA",
        "UNEXPECTED",
        "ERROR proc_pkt.plaintext",
    ];
    let lines = status.split(|&byte| byte == b'\n');
    let keywords = lines.filter_map(|line| {
        let line = String::from_utf8_lossy(line.strip_prefix(b"[GNUPG:] ")?) + " ";
        SUCCESS.into_iter().chain(ERRORS).find(|known| line.starts_with(&format!("{known} ")))
    });
    Vec::from_iter(keywords) == SUCCESS
}

/// The secrets in a plaintext that is decrypted before its file is parsed: its scalar values.
pub(super) fn values_in(text: String) -> Vec<String> {
    fn collect(value: Value, values: &mut Vec<String>) {
        match value {
            Value::String(text) => values.push(text),
            Value::Number(number) => values.push(number.to_string()),
            Value::Array(members) => members.into_iter().for_each(|it| collect(it, values)),
            Value::Object(entries) => entries.into_iter().for_each(|(_, it)| collect(it, values)),
            Value::Null | Value::Bool(_) => {}
        }
    }
    let mut values = Vec::new();
    collect(brine_runtime::yaml::load(&text).unwrap_or_default(), &mut values);
    // Skip flags and short numbers, which would be masked wherever they appear.
    values.retain(|value| value.len() >= 4);
    // Add the whole text too: inside quotes or a block scalar it is not parsed.
    values.push(text.trim().to_owned());
    values
}
