//! Compares, hashes and diffs file contents without loading a large file into memory.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use brine_sls::tree::Content;
use brine_wire::minion::files::PIECE_BYTES;
use serde::Deserialize;
use sha2::Digest;
use similar::TextDiff;

/// A larger file gets no diff.
const MAX_DIFF_BYTES: u64 = 1 << 20;

/// After this timeout the diff is still correct, but may not be minimal.
const DIFF_TIMEOUT: Duration = Duration::from_secs(1);

/// A larger file is not edited or rendered.
const MAX_READ_BYTES: u64 = 256 << 20;

fn for_each_block(content: &Content, mut consume: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    for offset in (0..).step_by(PIECE_BYTES) {
        let block = content.piece(offset)?;
        consume(&block)?;
        if block.len() < PIECE_BYTES {
            break;
        }
    }
    Ok(())
}

pub fn copy_content(content: &Content, into: &mut impl Write) -> Result<()> {
    for_each_block(content, |block| Ok(into.write_all(block)?))
}

pub fn read_all(content: &Content) -> Result<Vec<u8>> {
    ensure!(content.size()? <= MAX_READ_BYTES, "it is larger than {} MiB", MAX_READ_BYTES >> 20);
    let mut bytes = Vec::new();
    copy_content(content, &mut bytes).map(|()| bytes)
}

pub fn same_content(a: &Content, b: &Content) -> Result<bool> {
    let length = a.size()?;
    if length != b.size()? {
        return Ok(false);
    }
    for offset in (0..length).step_by(PIECE_BYTES) {
        if a.piece(offset)? != b.piece(offset)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Returns a unified diff, or a short summary for binary and large files.
pub fn describe_diff(old: &Content, new: &Content) -> Result<String> {
    let is_binary = |content: &Content| content.piece(0).map(|start| start.contains(&0));
    let summary = match (is_binary(old)?, is_binary(new)?) {
        (true, true) => "Replace binary file",
        (true, false) => "Replace binary file with text file",
        (false, true) => "Replace text file with binary file",
        _ if old.size()?.max(new.size()?) > MAX_DIFF_BYTES => "Replace large file",
        _ => {
            let (old, new) = (readable(&read_all(old)?), readable(&read_all(new)?));
            let diff = TextDiff::configure().timeout(DIFF_TIMEOUT).diff_lines(&*old, &*new);
            let diff = diff.unified_diff().header("", "").to_string();
            if !diff.is_empty() {
                return Ok(brine_runtime::secrets::mask_replaced(diff));
            }
            "Replace bytes that are not UTF-8"
        }
    };
    Ok(summary.into())
}

/// Reads the bytes that are not UTF-8 as Latin-1. The others stay UTF-8, so that a secret among them
/// is still recognized and masked.
fn readable(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().copied().map(char::from));
    }
    text
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Algorithm {
    Md5,
    Sha1,
    Sha224,
    Sha256,
    Sha384,
    Sha512,
}

impl Algorithm {
    /// Infers the algorithm from the length of a hexadecimal digest.
    pub fn from_digest(digest: &str) -> Option<Self> {
        let algorithm = match digest.len() {
            32 => Self::Md5,
            40 => Self::Sha1,
            56 => Self::Sha224,
            64 => Self::Sha256,
            96 => Self::Sha384,
            128 => Self::Sha512,
            _ => return None,
        };
        digest.bytes().all(|byte| byte.is_ascii_hexdigit()).then_some(algorithm)
    }

    /// Returns the digest in lower-case hexadecimal.
    pub fn digest(self, content: &Content) -> Result<String> {
        match self {
            Self::Md5 => digest::<md5::Md5>(content),
            Self::Sha1 => digest::<sha1::Sha1>(content),
            Self::Sha224 => digest::<sha2::Sha224>(content),
            Self::Sha256 => digest::<sha2::Sha256>(content),
            Self::Sha384 => digest::<sha2::Sha384>(content),
            Self::Sha512 => digest::<sha2::Sha512>(content),
        }
    }
}

/// Whether the content has a digest that is written as `HEX`, `TYPE=HEX` or `TYPE:HEX`.
pub fn has_digest(content: &Content, expected: &str) -> Result<bool> {
    let hex = expected.rsplit(['=', ':']).next().unwrap_or_default().trim();
    let algorithm =
        Algorithm::from_digest(hex).context("expected an MD5, SHA-1 or SHA-2 digest")?;
    Ok(algorithm.digest(content)?.eq_ignore_ascii_case(hex))
}

fn digest<D: Digest>(content: &Content) -> Result<String> {
    let mut hasher = D::new();
    for_each_block(content, |block| {
        hasher.update(block);
        Ok(())
    })?;
    Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}
