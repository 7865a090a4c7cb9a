//! Keeps secret mount options off command lines, which every user can read.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use tempfile::NamedTempFile;

use crate::filesystem::temporary_file;

/// An option whose name contains one of these words may hold a secret.
const SECRET_WORDS: [&str; 4] = ["pass", "secret", "token", "key"];

/// The options that a helper can read from a file: the type, the option, the option that names the
/// file, and what precedes the secret in it.
const FILE_OPTIONS: [[&str; 4]; 2] = [
    ["ceph", "secret=", "secretfile=", ""],
    ["ecryptfs", "passphrase_passwd=", "passphrase_passwd_file=", "passphrase_passwd="],
];

/// The secrets that reach `mount.TYPE` in another way, since `mount` passes all options on that
/// helper's command line.
#[derive(Default)]
pub(super) struct HelperSecrets {
    /// The value of the variable `PASSWD`.
    pub(super) password: Option<String>,
    _file: Option<NamedTempFile>,
}

impl HelperSecrets {
    /// Takes them out of `options`. Only a helper that runs as root can read the file.
    pub(super) fn take(fstype: &str, is_root: bool, options: &mut Vec<String>) -> Result<Self> {
        let helper = format!("mount.{fstype}");
        if !["/sbin", "/usr/sbin"].iter().any(|it| Path::new(it).join(&helper).exists()) {
            return Ok(Self::default());
        } else if ["cifs", "smb3"].contains(&fstype) {
            return Ok(Self { password: take_cifs_password(options), _file: None });
        }
        for [_, name, file_option, prefix] in
            FILE_OPTIONS.iter().filter(|it| is_root && it[0] == fstype)
        {
            for option in options.iter_mut() {
                let Some(secret) = option.strip_prefix(name) else { continue };
                let mut file = temporary_file(&std::env::temp_dir(), "")?;
                write!(file, "{prefix}{secret}")?;
                *option = format!("{file_option}{}", file.path().display());
                return Ok(Self { password: None, _file: Some(file) });
            }
        }
        Ok(Self::default())
    }
}

fn take_cifs_password(options: &mut Vec<String>) -> Option<String> {
    let (index, mut password) = options.iter().enumerate().find_map(|(index, option)| {
        let (name, value) = option.split_once('=')?;
        let password = match name {
            "password" | "pass" => value,
            "username" | "user" => value.split_once('%')?.1,
            _ => return None,
        };
        Some((index, password.to_owned()))
    })?;
    // Two commas are an escaped one.
    let length = options[index].len() - password.len();
    while options.get(index + 1).is_some_and(String::is_empty) && index + 2 < options.len() {
        password += &format!(",{}", options[index + 2]);
        options.drain(index + 1..index + 3);
    }
    match options[index].starts_with("user") {
        true => options[index].truncate(length - 1),
        false => drop(options.remove(index)),
    }
    Some(password)
}

pub(super) fn is_secret(option: &str) -> bool {
    option.split_once('=').is_some_and(|(name, value)| {
        SECRET_WORDS.iter().any(|word| name.contains(word))
            || name.starts_with("user") && value.contains(['%', ':'])
    })
}
