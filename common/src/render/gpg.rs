//! The `gpg` renderer, which replaces each PGP message with what the `gpg` program makes of it.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use brine_wire::value::Value;

use crate::locked::Locked;
use crate::tree::LARGEST_BYTES;

const BEGIN: &str = "-----BEGIN PGP MESSAGE-----";
const END: &str = "-----END PGP MESSAGE-----";

const PATIENCE: Duration = Duration::from_secs(20);

/// Clones share what has been decrypted, so that a message costs one process and not one for each
/// minion. That is kept in memory only.
#[derive(Clone)]
pub struct Gpg {
    keys: PathBuf,
    known: Arc<Mutex<HashMap<String, String>>>,
}

impl Gpg {
    /// `keys` is the home folder that `gpg` is given.
    pub fn new(keys: PathBuf) -> Self {
        Self { keys, known: Arc::default() }
    }

    /// Adds the text of each message to `secrets`.
    pub(super) fn decrypt_data(&self, value: &mut Value, secrets: &mut Vec<String>) -> Result<()> {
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
            ensure!(plain.len() <= LARGEST_BYTES, "it decrypts to more than the limit of 64 MiB");
            rest = &rest[start + length..];
        }
        if !text.contains(BEGIN) {
            return Ok(text.into());
        }
        Ok((plain + rest).trim_end_matches('\n').into())
    }

    fn decrypt(&self, message: &str) -> Result<String> {
        let known = || self.known.locked();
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
        ensure!(
            self.keys.is_dir(),
            "there is no folder of keys at {keys} (the setting gpg_keydir)"
        );
        let mut child = Command::new("gpg")
            .args(["--batch", "--no-tty", "--quiet", "--disable-dirmngr", "--skip-verify"])
            .args(["--status-fd=2", "--decrypt", "--homedir"])
            .arg(&self.keys)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .context("cannot run the program gpg")?;
        let (mut input, output) =
            child.stdin.take().zip(child.stdout.take()).context("gpg has no pipes")?;
        let errors = child.stderr.take().context("gpg has no pipes")?;
        let status = thread::spawn(move || has_decrypted_whole(errors));
        let (message, (done, answer)) = (message.to_owned(), mpsc::channel());
        thread::spawn(move || input.write_all(message.as_bytes()));
        thread::spawn(move || {
            let mut plain = Vec::new();
            done.send(output.take(LARGEST_BYTES as u64 + 1).read_to_end(&mut plain).map(|_| plain))
        });
        let Ok(plain) = answer.recv_timeout(PATIENCE) else {
            child.kill().and_then(|()| child.wait())?;
            bail!("gpg did not answer in {} s", PATIENCE.as_secs());
        };
        let (plain, exit) = (plain?, child.wait()?);
        ensure!(plain.len() <= LARGEST_BYTES, "it decrypts to more than the limit of 64 MiB");
        ensure!(
            exit.success() || exit.code().is_some() && matches!(status.join(), Ok(true)),
            "gpg cannot decrypt a message with the keys in {keys}"
        );
        String::from_utf8(plain).ok().context("a decrypted message is not UTF-8")
    }
}

/// Reads gpg's status lines to their end. Its exit status is also 2 after faults that leave the text
/// whole, such as a key that it tried in vain for a hidden recipient.
fn has_decrypted_whole(status: impl Read) -> bool {
    const WHOLE: [&str; 4] = ["BEGIN_DECRYPTION", "PLAINTEXT", "DECRYPTION_OKAY", "END_DECRYPTION"];
    const FAULTS: [&str; 6] = [
        "BADARMOR",
        "BADMDC",
        "DECRYPTION_FAILED",
        "NODATA",
        "UNEXPECTED",
        "ERROR proc_pkt.plaintext",
    ];
    let lines = BufReader::new(status).split(b'\n').map_while(Result::ok);
    let keywords = lines.filter_map(|line| {
        let line = String::from_utf8_lossy(line.strip_prefix(b"[GNUPG:] ")?) + " ";
        WHOLE.into_iter().chain(FAULTS).find(|known| line.starts_with(&format!("{known} ")))
    });
    Vec::from_iter(keywords) == WHOLE
}

/// The secrets of a message that is decrypted before its file is parsed: the values that it holds.
pub(super) fn values_in(text: String) -> Vec<String> {
    fn gather(value: Value, values: &mut Vec<String>) {
        match value {
            Value::String(text) => values.push(text),
            Value::Number(number) => values.push(number.to_string()),
            Value::Array(members) => members.into_iter().for_each(|it| gather(it, values)),
            Value::Object(entries) => entries.into_iter().for_each(|(_, it)| gather(it, values)),
            Value::Null | Value::Bool(_) => {}
        }
    }
    let mut values = Vec::new();
    gather(crate::yaml::load(&text).unwrap_or_default(), &mut values);
    // Such a file has flags and small numbers too, which would be masked wherever they appear.
    values.retain(|value| value.len() >= 4);
    // Within quotes or a block scalar it is not parsed.
    values.push(text.trim().to_owned());
    values
}
