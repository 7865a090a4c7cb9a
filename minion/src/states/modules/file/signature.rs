//! Verifies the OpenPGP signature of a source or of its checksum file, with `gpg`.

use std::fs::File;
use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use brine_runtime::config::OneOrMany;
use brine_sls::tree::Content;
use brine_system::Exec;
use brine_system::command::SystemCommand;
use brine_system::filesystem::{AbsolutePath, TemporaryDirectory, copy_content, read_all};
use brine_wire::value::Value;
use serde::Deserialize;

use super::source::Source;
use crate::states::table::Context;

/// The `signature` and `source_hash_sig` arguments.
#[derive(Default, Deserialize)]
#[serde(try_from = "Value")]
pub(in crate::states::modules) enum Signature {
    #[default]
    Unsigned,
    /// The file contains its signature.
    Inline,
    Detached(Source),
}

impl TryFrom<Value> for Signature {
    type Error = anyhow::Error;

    fn try_from(value: Value) -> Result<Self> {
        match value {
            _ if value == true => Ok(Self::Inline),
            _ if value == false || value == "" => Ok(Self::Unsigned),
            _ if value.is_string() => Source::try_from(value).map(Self::Detached),
            _ => bail!("expected True, or the address of one signature file"),
        }
    }
}

impl Signature {
    pub(super) fn is_required(&self) -> bool {
        !matches!(self, Self::Unsigned)
    }
}

/// A state's arguments that say what must be signed, and by whom.
#[derive(Clone, Copy)]
pub(in crate::states::modules) struct Signing<'a> {
    pub(in crate::states::modules) signature: &'a Signature,
    pub(in crate::states::modules) source_hash_sig: &'a Signature,
    pub(in crate::states::modules) signed_by_any: Option<&'a OneOrMany<String>>,
    pub(in crate::states::modules) signed_by_all: Option<&'a OneOrMany<String>>,
    pub(in crate::states::modules) keyring: Option<&'a str>,
    pub(in crate::states::modules) gnupghome: Option<&'a AbsolutePath>,
    pub(in crate::states::modules) sig_backend: Option<&'a str>,
}

impl Default for Signing<'_> {
    fn default() -> Self {
        static UNSIGNED: Signature = Signature::Unsigned;
        Self {
            signature: &UNSIGNED,
            source_hash_sig: &UNSIGNED,
            signed_by_any: None,
            signed_by_all: None,
            keyring: None,
            gnupghome: None,
            sig_backend: None,
        }
    }
}

impl Signing<'_> {
    /// Rejects arguments that ask for a verification that would not happen. `hashes` has the
    /// `source_hash` in effect for each source.
    pub(in crate::states::modules) fn check(&self, hashes: &[Option<&str>]) -> Result<()> {
        if !self.signature.is_required() && !self.source_hash_sig.is_required() {
            ensure!(
                listed(self.signed_by_any).is_empty() && listed(self.signed_by_all).is_empty(),
                "`signed_by_any` and `signed_by_all` need `signature` or `source_hash_sig`"
            );
            return Ok(());
        }
        // An empty list is often a missing pillar value, and must not widen the trust.
        let lists = [self.signed_by_any, self.signed_by_all];
        ensure!(
            lists.iter().all(Option::is_none) || lists.iter().any(|it| !listed(*it).is_empty()),
            "`signed_by_any` or `signed_by_all` is empty; omit it to trust every key in the keyring"
        );
        let backend = self.sig_backend.unwrap_or("gpg");
        ensure!(backend == "gpg", "the `sig_backend` {backend} is not supported; use gpg");
        ensure!(!hashes.is_empty(), "`signature` and `source_hash_sig` need a `source`");
        let is_address = |hash: &str| Source::try_from(Value::from(hash)).is_ok();
        ensure!(
            !self.source_hash_sig.is_required()
                || hashes.iter().all(|hash| hash.is_some_and(is_address)),
            "`source_hash_sig` needs the address of a file in `source_hash`, and no `skip_verify`"
        );
        Ok(())
    }

    /// Everything that the verification of a source depends on, besides its content and the keys.
    pub(in crate::states::modules) fn source_requirements(&self) -> Vec<&str> {
        let signature = match self.signature {
            Signature::Unsigned => return Vec::new(),
            Signature::Inline => "",
            Signature::Detached(source) => source.address.as_str(),
        };
        let home = self.gnupghome.and_then(|it| it.to_str()).unwrap_or_default();
        let mut all = vec![signature, home, self.keyring.unwrap_or_default()];
        for keys in [self.signed_by_any, self.signed_by_all] {
            all.push("");
            all.extend(listed(keys).iter().map(String::as_str));
        }
        all
    }

    pub(in crate::states::modules) fn verify_source(
        &self,
        content: &Content,
        source: &Source,
        verify_ssl: bool,
        context: &Context<'_>,
    ) -> Result<()> {
        let verify = || -> Result<()> {
            self.verify(self.signature, content, verify_ssl, context)?;
            // The whole file is used, and gpg skips what surrounds a signed message.
            ensure!(
                !matches!(self.signature, Signature::Inline) || is_one_message(&read_all(content)?),
                "it is binary, or has text outside of the signed message; use a detached signature"
            );
            Ok(())
        };
        verify().with_context(|| not_verified(source))
    }

    /// Verifies a checksum file, and returns the part of it that is signed.
    pub(super) fn verify_checksums(
        &self,
        content: Content,
        list: &Source,
        verify_ssl: bool,
        context: &Context<'_>,
    ) -> Result<Content> {
        let signed = self.verify(self.source_hash_sig, &content, verify_ssl, context);
        Ok(signed.with_context(|| not_verified(list))?.unwrap_or(content))
    }

    /// Returns the signed data if the signature is inline.
    fn verify(
        &self,
        signature: &Signature,
        content: &Content,
        verify_ssl: bool,
        context: &Context<'_>,
    ) -> Result<Option<Content>> {
        if !signature.is_required() {
            return Ok(None);
        }
        let directory = TemporaryDirectory::new()?;
        let save = |name: &str, content: &Content| -> Result<String> {
            let path = directory.path().join(name);
            copy_content(content, &mut File::create(&path)?)?;
            Ok(text(&path))
        };
        let (mut gpg, output) = (self.gpg(), directory.path().join("signed"));
        if let Signature::Detached(source) = signature {
            let detached = source.open(verify_ssl, context)?;
            let detached =
                detached.with_context(|| format!("there is no file {}", source.redacted()))?;
            gpg = gpg.args(["--verify", "--"]).arg(save("signature", &detached)?);
        } else {
            gpg = gpg.arg("--output").arg(text(&output)).args(["--verify", "--"]);
        }
        let result = context.host.run(gpg.arg(save("data", content)?))?;
        result.ensure_finished()?;
        let signers = signers(&result.stdout);
        ensure!(!signers.is_empty(), "{}", result.stderr.replace('\n', "; "));
        let has_signed = |key: &String| {
            signers.iter().any(|signer| signer.eq_ignore_ascii_case(&key.replace(' ', "")))
        };
        let any = listed(self.signed_by_any);
        ensure!(
            any.is_empty() || any.iter().any(has_signed),
            "no key of `signed_by_any` signed it"
        );
        if let Some(key) = listed(self.signed_by_all).iter().find(|&key| !has_signed(key)) {
            bail!("the key {key} of `signed_by_all` did not sign it");
        }
        match signature {
            Signature::Inline => Ok(Some(Content::File(File::open(output)?))),
            _ => Ok(None),
        }
    }

    fn gpg(&self) -> SystemCommand {
        let home = self.gnupghome.map(|home| format!("--homedir={}", text(home)));
        let keyring = self.keyring.filter(|it| !it.is_empty());
        let keyring = keyring.map(|it| ["--no-default-keyring".into(), format!("--keyring={it}")]);
        SystemCommand::new("gpg")
            .args(["--batch", "--no-auto-key-retrieve", "--status-fd=1"])
            .args(home)
            .args(keyring.into_iter().flatten())
    }
}

/// The fingerprints of the primary keys whose signatures are good, from gpg's status lines. The
/// exit status cannot tell, because a second signature by an unknown key makes it nonzero.
fn signers(status: &str) -> Vec<&str> {
    let (mut signers, mut is_good) = (Vec::new(), false);
    for line in status.lines().filter_map(|line| line.strip_prefix("[GNUPG:] ")) {
        let mut words = line.split(' ');
        match words.next().unwrap_or_default() {
            "NEWSIG" => is_good = false,
            // An expired or revoked key has VALIDSIG too, but no GOODSIG.
            "GOODSIG" => is_good = true,
            "VALIDSIG" if is_good => signers.extend(words.nth(9)),
            "BADSIG" | "ERROR" | "NODATA" | "UNEXPECTED" => return Vec::new(),
            _ => {}
        }
    }
    signers
}

/// Whether this is one armored or clear-signed message, without any of the text that gpg skips. A
/// binary message does not count, because gpg ignores what follows its compressed data.
fn is_one_message(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes.trim_ascii());
    let mut lines = text.lines().map(str::trim_ascii_end);
    let end = match lines.next() {
        Some("-----BEGIN PGP MESSAGE-----") => "-----END PGP MESSAGE-----",
        Some("-----BEGIN PGP SIGNED MESSAGE-----") => {
            let has_plain_headers = skip_headers(&mut lines, "Hash: ");
            // In the signed text, a leading dash is escaped.
            let next_marker = lines.find(|line| line.starts_with("-----"));
            if !has_plain_headers || next_marker != Some("-----BEGIN PGP SIGNATURE-----") {
                return false;
            }
            "-----END PGP SIGNATURE-----"
        }
        _ => return false,
    };
    if !skip_headers(&mut lines, "Version: ") || lines.next_back() != Some(end) {
        return false;
    }
    let mut body = Vec::from_iter(lines);
    let checksum = body.pop_if(|line| line.len() == 5 && line.starts_with('='));
    let is_base64 = |text: &str| BASE64_STANDARD.decode(text).is_ok();
    is_base64(&body.concat()) && checksum.is_none_or(|line| is_base64(&line[1..]))
}

/// Reads up to the empty line, and returns whether each header is `prefix` and plain words.
fn skip_headers(lines: &mut dyn Iterator<Item = &str>, prefix: &str) -> bool {
    let is_plain = |it: char| it.is_ascii_alphanumeric() || " ,-./()".contains(it);
    let mut headers = lines.take_while(|line| !line.is_empty());
    headers.all(|line| line.strip_prefix(prefix).is_some_and(|value| value.chars().all(is_plain)))
}

fn listed(keys: Option<&OneOrMany<String>>) -> &[String] {
    keys.map_or(&[][..], |keys| &keys.0)
}

fn not_verified(source: &Source) -> String {
    format!("{}: its signature could not be verified", source.redacted())
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}
