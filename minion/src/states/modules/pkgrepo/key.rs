//! The key that a repository is signed with, and the keyring in which apt finds it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::super::pkg::fetch;
use crate::filesystem::TemporaryDirectory;
use crate::functions::{Tool, Work};
use crate::states::Context;
use crate::system::download::{download, is_on_the_web};

const BEGIN: &str = "-----BEGIN PGP PUBLIC KEY BLOCK-----";
const TRUSTED: &str = "/etc/apt/trusted.gpg.d";

pub(super) enum Origin<'a> {
    Url(&'a str),
    Text(&'a str),
    /// `lookup` is the URL to which an id is added.
    Server {
        lookup: String,
        ids: Vec<&'a str>,
    },
}

impl<'a> Origin<'a> {
    pub(super) fn server(server: &str, ids: &'a [String]) -> Result<Self> {
        let ids = Vec::from_iter(ids.iter().map(|id| id.trim_start_matches("0x")));
        let is_id = |id: &&str| id.len() >= 8 && id.chars().all(|it| it.is_ascii_hexdigit());
        ensure!(ids.iter().all(is_id), "a `keyid` must have 8 hexadecimal digits or more");
        let (scheme, host) =
            server.trim_end_matches('/').split_once("://").unwrap_or(("hkp", server));
        let base = match scheme {
            "hkps" | "https" => format!("https://{host}"),
            "hkp" if !host.contains(':') => format!("http://{host}:11371"),
            "hkp" | "http" => format!("http://{host}"),
            _ => bail!("the `keyserver` must speak hkp, hkps, http or https"),
        };
        Ok(Self::Server { lookup: format!("{base}/pks/lookup?op=get&options=mr&search=0x"), ids })
    }

    fn source(&self) -> String {
        match self {
            Self::Url(url) => (*url).into(),
            Self::Text(_) => String::new(),
            Self::Server { ids, .. } => ids.join(" "),
        }
    }
}

pub(super) struct Key<'a> {
    origin: Origin<'a>,
    pub(super) keyring: PathBuf,
}

impl<'a> Key<'a> {
    /// Without `signed_by` the key is trusted for all repositories, as `apt-key` had it.
    pub(super) fn new(origin: Origin<'a>, signed_by: Option<&str>, uri: &str) -> Result<Self> {
        let keyring = match signed_by {
            Some(path) => {
                let is_one_path = path.starts_with('/') && !path.contains(',');
                ensure!(is_one_path, "`signed-by` must be the one absolute path to put the key at");
                path.into()
            }
            None => {
                let hash = blake3::hash(format!("{uri} {}", origin.source()).as_bytes());
                Path::new(TRUSTED).join(format!("brine-{}.gpg", &hash.to_hex()[..16]))
            }
        };
        Ok(Self { origin, keyring })
    }

    /// Whether the keyring has a key that would come from the network. `None` for any other key.
    fn has_remote_key(&self, work: &Work) -> Result<Option<bool>> {
        Ok(match &self.origin {
            Origin::Server { ids, .. } if self.keyring.exists() => {
                let home = TemporaryDirectory::new()?;
                let show = gpg(home.path()).args(["--with-colons", "--show-keys"]);
                let listed = work.run(show.arg(self.keyring.to_string_lossy()))?.stdout;
                Some(ids.iter().all(|id| listed.contains(&format!("{}:", id.to_uppercase()))))
            }
            Origin::Server { .. } => Some(false),
            Origin::Url(url) if is_on_the_web(url) => Some(self.keyring.exists()),
            Origin::Url(_) | Origin::Text(_) => None,
        })
    }

    /// What the keyring must hold, unless it does. A key from the network is fetched only if it is
    /// missing, or `afresh`. In test mode it is not, and the content is then empty.
    pub(super) fn new_content(
        &self,
        context: &Context<'_>,
        afresh: bool,
    ) -> Result<Option<Vec<u8>>> {
        match self.has_remote_key(context.work)? {
            Some(has) if context.test || (has && !afresh) => return Ok((!has).then(Vec::new)),
            _ => {}
        }
        let packets = dearmor(&self.get(context)?)?;
        let had = fs::read(&self.keyring).ok().and_then(|had| dearmor(&had).ok());
        if had.as_ref() == Some(&packets) {
            return Ok(None);
        }
        // apt goes by the name of the file.
        Ok(Some(match self.keyring.extension().is_some_and(|it| it == "asc") {
            true => armor(&packets),
            false => packets,
        }))
    }

    fn get(&self, context: &Context<'_>) -> Result<Vec<u8>> {
        let folder = TemporaryDirectory::new()?;
        let file = folder.path().join("key");
        let (work, path) = (context.work, file.to_string_lossy());
        match &self.origin {
            Origin::Text(text) => return Ok(text.as_bytes().into()),
            Origin::Url(url) => fetch(context, url, &file)?,
            Origin::Server { lookup, ids } => {
                for id in ids {
                    download(work, &format!("{lookup}{id}"), &file)?;
                    work.output(gpg(folder.path()).args(["--import", &path]))?;
                }
                // Only the keys that were asked for are taken, whatever else the server has sent.
                let export = |id: &&str| {
                    let key = work.output(gpg(folder.path()).args(["--armor", "--export", id]))?;
                    ensure!(!key.is_empty(), "the keyserver sent no key with the id {id}");
                    Ok(key + "\n")
                };
                return Ok(ids.iter().map(export).collect::<Result<String>>()?.into());
            }
        }
        Ok(fs::read(&file)?)
    }
}

fn gpg(home: &Path) -> Tool {
    Tool::new("gpg").args(["--batch", "--no-autostart", "--homedir", &home.to_string_lossy()])
}

/// The packets of a key in either form.
fn dearmor(key: &[u8]) -> Result<Vec<u8>> {
    let is_public_key = |bytes: &[u8]| matches!(bytes.first(), Some(0x98..=0x9a | 0xc6));
    if is_public_key(key) {
        return Ok(key.into());
    }
    let mut packets = Vec::new();
    for block in String::from_utf8_lossy(key).split(BEGIN).skip(1) {
        let lines = block.lines().map(str::trim).take_while(|line| !line.starts_with("-----"));
        let body = String::from_iter(lines.filter(|it| !it.contains(':') && !it.starts_with('=')));
        BASE64_STANDARD.decode_vec(body, &mut packets).ok().context("the key is damaged")?;
    }
    ensure!(is_public_key(&packets), "the key is not a public OpenPGP key");
    Ok(packets)
}

fn armor(packets: &[u8]) -> Vec<u8> {
    let lines = packets.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n");
    let end = BEGIN.replace("BEGIN", "END");
    // OpenPGP's CRC-24.
    let sum = packets.iter().fold(0xb7_04ce_u32, |sum, &byte| {
        (0..8).fold(sum ^ (u32::from(byte) << 16), |sum, _| (sum << 1) ^ ((sum >> 23) * 0x186_4cfb))
    });
    let sum = BASE64_STANDARD.encode(&sum.to_be_bytes()[1..]);
    format!("{BEGIN}\n\n{}={sum}\n{end}\n", String::from_iter(lines)).into()
}
