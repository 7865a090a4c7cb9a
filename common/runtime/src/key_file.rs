//! Key files, which only their owner can read, and quoting of ids for `brine-key`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use brine_wire::{KeyPair, PublicKey};

use crate::storage::{self, Format};

const SECRET: Format = Format::SECRET_KEY;
const PUBLIC: Format = Format::PUBLIC_KEY;

/// Reads this host's key pair, generating it on first use.
pub fn load_or_generate(path: &Path) -> Result<KeyPair> {
    let secret = read_or_create(path, SECRET, || *KeyPair::generate().expose_secret())?;
    let mode = path.metadata()?.permissions().mode();
    ensure!(
        mode & 0o077 == 0,
        "others can read the secret key; run: chmod 600 {}",
        shell_word(&path.to_string_lossy())
    );
    Ok(KeyPair::from_secret(secret))
}

/// The file of a minion's secret key. A pre-seeded one has Salt's name, which does not count if the
/// file is Salt's own.
pub fn minion_key_path(pki: &Path) -> PathBuf {
    let preseeded = pki.join("minion.pem");
    let is_preseeded = match fs::read(&preseeded) {
        Ok(bytes) => !bytes.starts_with(b"-----BEGIN"),
        Err(_) => preseeded.exists(),
    };
    if is_preseeded { preseeded } else { pki.join("minion.key") }
}

/// Writes a new key pair to two files, neither of which may exist.
pub fn generate_pair(secret: &Path, public: &Path) -> Result<()> {
    for path in [secret, public] {
        ensure!(path.symlink_metadata().is_err(), "{} already exists", path.display());
    }
    pin_if_absent(public, load_or_generate(secret)?.public())?;
    // The packaged master must be able to read a copy that root has made.
    Ok(fs::set_permissions(public, Permissions::from_mode(0o644))?)
}

/// What [`generate_pair`] would write for this pair: the secret file, then the public one.
pub fn pair_as_text(pair: &KeyPair) -> (String, String) {
    (file_text(SECRET, *pair.expose_secret()), file_text(PUBLIC, pair.public().0))
}

/// Returns the key pinned in `path`. If there is none, pins `offered`.
pub fn pin_if_absent(path: &Path, offered: PublicKey) -> Result<PublicKey> {
    read_or_create(path, PUBLIC, || offered.0).map(PublicKey)
}

/// The key that is pinned in `path`, if there is one.
pub fn read_pinned(path: &Path) -> Result<Option<PublicKey>> {
    path.exists().then(|| read(path, PUBLIC).map(PublicKey)).transpose()
}

/// Quotes an id so that `brine-key -a` in a shell matches only that id. An unauthenticated client
/// chooses its own id, which may look like a glob, a list, a flag or a command.
pub fn quote_id(id: &str) -> String {
    let escape = |(at, c): (usize, char)| match c {
        '*' | '?' | '[' | ',' => format!("[{c}]"),
        '-' if at == 0 => "[-]".to_owned(),
        _ => c.to_string(),
    };
    shell_word(&id.char_indices().map(escape).collect::<String>())
}

fn shell_word(text: &str) -> String {
    if text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:@".contains(c)) {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Creates the file if it is missing, then reads it. Processes that race all read the winner's key.
fn read_or_create(
    path: &Path,
    format: Format,
    make: impl FnOnce() -> [u8; 32],
) -> Result<[u8; 32]> {
    if !path.exists() {
        storage::private_dir(path.parent().unwrap_or(path))?;
        storage::create(path, file_text(format, make()).as_bytes())?;
    }
    read(path, format)
}

fn file_text(format: Format, key: [u8; 32]) -> String {
    format!("{}{}\n", format.header(), encode_line(key))
}

fn read(path: &Path, format: Format) -> Result<[u8; 32]> {
    let parse = || {
        let bytes = fs::read(path)?;
        let text = str::from_utf8(format.strip(&bytes)?).unwrap_or_default().trim();
        let key = text.split_once(' ').and_then(|(hex, _)| PublicKey::from_hex(hex));
        key.map(|key| key.0).filter(|key| encode_line(*key) == text).context("it is damaged")
    };
    parse().with_context(|| format!("cannot read the key {}", path.display()))
}

/// Adds a checksum. Any 32 bytes are a valid key, so a flipped bit would otherwise be a new
/// identity.
fn encode_line(key: [u8; 32]) -> String {
    format!("{} {:08x}", PublicKey(key), crc32fast::hash(&key))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_in_a_hint_is_neither_a_pattern_nor_a_command() {
        let hints = ["web-1.example", "*", "a,b[1]", "-y", "it's $(id)"].map(quote_id);
        assert_eq!(hints, ["web-1.example", "'[*]'", "'a[,]b[[]1]'", "'[-]y'", r"'it'\''s $(id)'"]);
    }

    #[test]
    fn no_flipped_bit_makes_another_key() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("minion.key");
        let (key, whole) = (load_or_generate(&path).unwrap().public(), fs::read(&path).unwrap());
        for bit in 0..whole.len() * 8 {
            let mut bytes = whole.clone();
            bytes[bit / 8] ^= 1 << (bit % 8);
            fs::write(&path, bytes).unwrap();
            match load_or_generate(&path) {
                Ok(read) => assert_eq!(read.public(), key),
                Err(error) => assert!(error.to_string().ends_with("minion.key"), "{error}"),
            }
        }
    }

    #[test]
    fn a_key_is_made_once_and_refused_if_others_can_read_it() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("pki/minion.key");
        assert_eq!(
            load_or_generate(&path).unwrap().public(),
            load_or_generate(&path).unwrap().public()
        );
        fs::set_permissions(&path, PermissionsExt::from_mode(0o644)).unwrap();
        assert!(load_or_generate(&path).unwrap_err().to_string().contains("chmod 600"));
    }
}
