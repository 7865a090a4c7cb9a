//! A repository's signing key, and the keyring that apt reads it from.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use brine_system::Exec;
use brine_system::command::SystemCommand;
use brine_system::download::{download, is_http_url};
use brine_system::filesystem::TemporaryDirectory;

use super::super::pkg::fetch;
use crate::exec::BlockingContext;
use crate::states::table::Context;

const BEGIN: &str = "-----BEGIN PGP PUBLIC KEY BLOCK-----";
const TRUSTED_KEYS_DIR: &str = "/etc/apt/trusted.gpg.d";

pub(super) enum KeySource<'a> {
    Url(&'a str),
    Text(&'a str),
    /// The URL at which Launchpad has a PPA's key, as a JSON string.
    Launchpad(String),
    /// `lookup` is the URL to which a key id is appended.
    Server {
        lookup: String,
        ids: Vec<&'a str>,
    },
}

impl<'a> KeySource<'a> {
    pub(super) fn server(server: &str, ids: &'a [String]) -> Result<Self> {
        let ids = ids.iter().map(|id| check_key_id(id)).collect::<Result<_>>()?;
        let (scheme, server_host) =
            server.trim_end_matches('/').split_once("://").unwrap_or(("hkp", server));
        let base = match scheme {
            "hkps" | "https" => format!("https://{server_host}"),
            "hkp" if !server_host.contains(':') => format!("http://{server_host}:11371"),
            "hkp" | "http" => format!("http://{server_host}"),
            _ => bail!("the `keyserver` must speak hkp, hkps, http or https"),
        };
        Ok(Self::Server { lookup: format!("{base}/pks/lookup?op=get&options=mr&search=0x"), ids })
    }

    fn identifier(&self) -> String {
        match self {
            Self::Url(url) => (*url).into(),
            Self::Text(_) => String::new(),
            Self::Launchpad(url) => url.clone(),
            Self::Server { ids, .. } => ids.join(" "),
        }
    }
}

pub(super) struct Key<'a> {
    source: KeySource<'a>,
    pub(super) keyring: PathBuf,
}

impl<'a> Key<'a> {
    /// Without `signed_by`, the key is trusted for all repositories, as with `apt-key`.
    pub(super) fn new(source: KeySource<'a>, signed_by: Option<&str>, uri: &str) -> Result<Self> {
        let keyring = match signed_by {
            Some(path) => {
                let is_one_path = path.starts_with('/') && !path.contains(',');
                ensure!(is_one_path, "`signed-by` must be the one absolute path to put the key at");
                path.into()
            }
            None => {
                let hash = blake3::hash(format!("{uri} {}", source.identifier()).as_bytes());
                Path::new(TRUSTED_KEYS_DIR).join(format!("brine-{}.gpg", &hash.to_hex()[..16]))
            }
        };
        Ok(Self { source, keyring })
    }

    /// Whether the keyring already has a key that comes from the network. Returns `None` for any
    /// other key.
    fn has_remote_key(&self, ctx: &BlockingContext) -> Result<Option<bool>> {
        Ok(match &self.source {
            KeySource::Server { ids, .. } if self.keyring.exists() => {
                let listed = list_keys(ctx, &self.keyring)?;
                Some(ids.iter().all(|id| lists_id(&listed, id)))
            }
            KeySource::Server { .. } => Some(false),
            KeySource::Launchpad(_) => Some(self.keyring.exists()),
            KeySource::Url(url) if is_http_url(url) => Some(self.keyring.exists()),
            KeySource::Url(_) | KeySource::Text(_) => None,
        })
    }

    /// Returns the new content of the keyring, or `None` if it is up to date. A network key is
    /// fetched only if it is missing or `refetch` is set. Test mode does not fetch it, and returns
    /// empty content.
    pub(super) fn new_content(
        &self,
        context: &Context<'_>,
        refetch: bool,
    ) -> Result<Option<Vec<u8>>> {
        match self.has_remote_key(context.host)? {
            Some(has) if context.test || (has && !refetch) => return Ok((!has).then(Vec::new)),
            _ => {}
        }
        let packets = dearmor(&self.fetch_key(context)?)?;
        let existing = fs::read(&self.keyring).ok().and_then(|existing| dearmor(&existing).ok());
        if existing.as_ref() == Some(&packets) {
            return Ok(None);
        }
        // apt infers the format from the file extension.
        Ok(Some(match self.keyring.extension().is_some_and(|it| it == "asc") {
            true => armor(&packets),
            false => packets,
        }))
    }

    fn fetch_key(&self, context: &Context<'_>) -> Result<Vec<u8>> {
        let directory = TemporaryDirectory::new()?;
        let file = directory.path().join("key");
        let (ctx, path) = (context.host, file.to_string_lossy());
        match &self.source {
            KeySource::Text(text) => return Ok(text.as_bytes().into()),
            KeySource::Url(url) => fetch(context, url, &file)?,
            KeySource::Launchpad(url) => {
                download(ctx, url, &file).context("Launchpad has no key for the PPA")?;
                let key = serde_json::from_slice::<String>(&fs::read(&file)?);
                return Ok(key.ok().context("Launchpad's answer is not a key")?.into());
            }
            KeySource::Server { lookup, ids } => {
                for id in ids {
                    download(ctx, &format!("{lookup}{id}"), &file)?;
                    ctx.output(gpg(directory.path()).args(["--import", &path]))?;
                }
                // Export only the requested keys, whatever else the server sent.
                let export = |id: &&str| {
                    let key =
                        ctx.output(gpg(directory.path()).args(["--armor", "--export", id]))?;
                    ensure!(!key.is_empty(), "the keyserver sent no key with the id {id}");
                    Ok(key + "\n")
                };
                return Ok(ids.iter().map(export).collect::<Result<String>>()?.into());
            }
        }
        Ok(fs::read(&file)?)
    }
}

/// Returns the id without `0x`.
pub(super) fn check_key_id(id: &str) -> Result<&str> {
    let id = id.trim_start_matches("0x");
    let is_id = id.len() >= 8 && id.chars().all(|it| it.is_ascii_hexdigit());
    ensure!(is_id, "a `keyid` must have 8 hexadecimal digits or more");
    Ok(id)
}

/// The administrator's keyrings that have this key and no other.
pub(super) fn keyrings_with_only(ctx: &BlockingContext, id: &str) -> Result<Vec<PathBuf>> {
    let (id, mut paths) = (check_key_id(id)?, Vec::new());
    let directories = [TRUSTED_KEYS_DIR, "/etc/apt/keyrings"].into_iter().flat_map(fs::read_dir);
    for path in directories.flatten().flatten().map(|entry| entry.path()) {
        let listed = list_keys(ctx, &path)?;
        if lists_id(&listed, id) && listed.lines().filter(|it| it.starts_with("pub:")).count() == 1
        {
            paths.push(path);
        }
    }
    Ok(paths)
}

fn list_keys(ctx: &BlockingContext, keyring: &Path) -> Result<String> {
    let home = TemporaryDirectory::new()?;
    let show = gpg(home.path()).args(["--with-colons", "--show-keys"]);
    Ok(ctx.run(show.arg(keyring.to_string_lossy()))?.stdout)
}

fn lists_id(listed: &str, id: &str) -> bool {
    listed.contains(&format!("{}:", id.to_uppercase()))
}

fn gpg(home: &Path) -> SystemCommand {
    SystemCommand::new("gpg").args([
        "--batch",
        "--no-autostart",
        "--homedir",
        &home.to_string_lossy(),
    ])
}

/// Returns the binary packets of an armored or binary key.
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
