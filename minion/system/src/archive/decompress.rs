//! Decompresses a tar archive as a stream: gzip in this process, and the others with their programs.

use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::process::Command;

use anyhow::{Context, Result};
use brine_runtime::process::{BlockingChild, describe_exit, which};
use flate2::bufread::GzDecoder;

use super::Archive;
use crate::Exec;

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

/// The first bytes of each compression, and the program that reads it.
const PROGRAMS: [(&[u8], &str); 6] = [
    (b"BZh", "bzip2"),
    (b"\xfd7zXZ\0", "xz"),
    (b"\x5d\0\0", "xz"),
    (b"\x28\xb5\x2f\xfd", "zstd"),
    (b"LZIP", "lzip"),
    (b"\x1f\x9d", "gzip"),
];

const BUFFER_BYTES: usize = 64 << 10;

impl Archive<'_> {
    /// A damaged stream is an error no later than at its end.
    pub(super) fn decompressed(&self) -> Result<Box<dyn Read + '_>> {
        let (mut start, mut file) = ([0; 512], &self.file);
        let length = file.read_at(&mut start, 0)?;
        let start = &start[..length];
        file.rewind()?;
        let plain = BufReader::with_capacity(BUFFER_BYTES, file);
        let known = PROGRAMS.iter().find(|(magic, _)| start.starts_with(magic));
        let custom = self.options.decompressor.split_first();
        Ok(match (known, custom) {
            _ if start.starts_with(GZIP_MAGIC) => Box::new(Gzip(Some(GzDecoder::new(plain)))),
            _ if start.get(257..262) == Some(b"ustar") => Box::new(plain),
            (Some((_, program)), _) => self.filtered(program, &["-dc".into()])?,
            (None, Some((program, arguments))) => self.filtered(program, arguments)?,
            (None, None) => Box::new(plain),
        })
    }

    fn filtered(&self, program: &str, arguments: &[String]) -> Result<Box<dyn Read + '_>> {
        let path = which(program.as_ref())
            .with_context(|| format!("it needs {program}, which is not installed"))?;
        let input = format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd());
        let mut command = Command::new("/bin/sh");
        command.args(["-c", r#"exec "$@" <"$0""#, &input]).arg(path).args(arguments);
        let (child, program) = (BlockingChild::spawn(command)?, program.into());
        let filter = Filter { ctx: self.ctx, program, child };
        Ok(Box::new(BufReader::with_capacity(BUFFER_BYTES, filter)))
    }
}

/// Reads concatenated gzip streams. Unlike `MultiGzDecoder`, it accepts the zeros with which
/// bsdtar pads the last one.
struct Gzip<R>(Option<GzDecoder<R>>);

impl<R: BufRead> Read for Gzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(decoder) = &mut self.0 {
            let length = decoder.read(buffer)?;
            if length > 0 || buffer.is_empty() {
                return Ok(length);
            }
            let has_more = decoder.get_mut().fill_buf()?.first() == GZIP_MAGIC.first();
            self.0 = self.0.take().filter(|_| has_more).map(|it| GzDecoder::new(it.into_inner()));
        }
        Ok(0)
    }
}

/// The output of a program, which ends with an error if the program fails.
struct Filter<'a> {
    ctx: &'a dyn Exec,
    program: String,
    child: BlockingChild,
}

impl Read for Filter<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            self.ctx.cancellation().check().map_err(io::Error::other)?;
            let length = self.child.poll_read(buffer)?;
            if length > 0 {
                return Ok(length);
            }
            match self.child.try_wait()?.filter(|_| self.child.has_closed_stdout()) {
                None => {}
                Some(status) if status.success() => return Ok(0),
                Some(status) => {
                    let message = format!("{} failed: {}", self.program, describe_exit(status));
                    return Err(io::Error::other(self.child.stderr_tail().append_to(message)));
                }
            }
        }
    }
}
