//! The `hashutil.*` functions that read and write files, and the test behind the `is_bin_file`
//! filter. The other `hashutil.*` functions are `portable`.

use std::fs::File;

use anyhow::{Context, Result, ensure};
use brine_runtime::yaml::binary;
use brine_sls::tree::Content;
use brine_system::filesystem::{
    AbsolutePath, ExpandedPath, Mode, PathLock, SymlinkMode, read_all, write_atomically,
};

use crate::exec::functions;

/// How much of a file decides whether it is binary.
const SAMPLE_BYTES: usize = 2048;

functions! {
    /// Returns a file as Base64, in lines of 76 characters.
    "hashutil.base64_encodefile"(ctx, fname: ExpandedPath) {
        let bytes = binary::to_text(read_all(&open(&fname)?)?);
        Ok(ctx.call_with("hashutil.base64_encodestring", [bytes.into()], [])?.value)
    }

    /// Decodes Base64 into a file.
    "hashutil.base64_decodefile"(ctx, instr: String, outfile: AbsolutePath) {
        let bytes = binary::decode_base64(&instr).context("`instr` is not Base64")?;
        let _lock = PathLock::acquire(ctx, &outfile, SymlinkMode::Follow)?;
        write_atomically(&outfile, &bytes, Mode::for_new_file().0)?;
        Ok(true)
    }

    /// Returns whether the start of a file has a NUL, or is more than 30% other than text.
    "file.is_binary"(_, path: ExpandedPath) {
        let mut start = open(&path)?.piece(0)?;
        start.truncate(SAMPLE_BYTES);
        // The sample may end in the middle of a character.
        let is_utf8 = str::from_utf8(&start).err().is_none_or(|error| error.error_len().is_none());
        let is_text = |byte: u8| {
            matches!(byte, b' '..=b'~' | b'\n' | b'\r' | b'\t' | 0x08 | 0x0c) || is_utf8 && byte > 0x7f
        };
        let others = start.iter().filter(|byte| !is_text(**byte)).count();
        Ok(start.contains(&0) || others * 10 > start.len() * 3)
    }
}

fn open(path: &ExpandedPath) -> Result<Content> {
    ensure!(path.is_file(), "{} is not a regular file", path.display());
    let file = File::open(&**path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(Content::File(file))
}
