//! Limits the memory of one target's compiled patterns. Their length is no guide: `\w{100}` takes
//! megabytes, and a grain test has a pattern per delimiter.

use std::ops::Range;

use super::error::SpanError;

const BYTES: usize = 64 << 20;

/// Each pattern is charged an estimate before it is compiled.
#[derive(Clone)]
pub struct Budget {
    limit: usize,
    left: usize,
}

impl Default for Budget {
    fn default() -> Self {
        Self::new(BYTES)
    }
}

impl Budget {
    pub fn new(bytes: usize) -> Self {
        Self { limit: bytes, left: bytes }
    }

    pub fn spent(&self) -> usize {
        self.limit - self.left
    }

    /// Charges `bytes`. `span` locates the pattern in the error.
    pub(super) fn spend(&mut self, bytes: usize, span: Range<usize>) -> Result<(), SpanError> {
        self.left = self.left.checked_sub(bytes).ok_or_else(|| {
            let limit = self.limit >> 20;
            SpanError::new(
                span,
                format!("its patterns compile to more than the limit of {limit} MiB"),
            )
        })?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use crate::{Target, TargetKind, TargetSpec};

    fn parse(text: String) -> Result<(), String> {
        let parsed =
            Target::parse(&TargetSpec::new(TargetKind::Compound, text), &Default::default());
        parsed.map(drop).map_err(|error| error.to_string())
    }

    #[test]
    fn no_target_multiplies_its_length_without_bound() {
        for text in [
            "?".repeat(2 << 20),
            format!("M@{}", "?".repeat(2 << 20)),
            format!("G@{}{}", "a:".repeat(255), "?".repeat(100_000)),
            format!("P@{}{}", "a:".repeat(255), r"\w(".repeat(500)),
            format!("E@{}", r"\w".repeat(30_000)),
            format!("E@{}", "(".repeat(100_000)),
            r"E@((\w{10}){10}){20}".into(),
            [r"E@\w{100}"; 1000].join(" or "),
        ] {
            assert!(parse(text).unwrap_err().contains("the limit of 64 MiB"));
        }
    }

    #[test]
    fn long_lists_of_ordinary_patterns_fit() {
        let hosts = Vec::from_iter((0..5000).map(|n| format!("web-{n}.example.*")));
        assert_eq!(parse(hosts.join(" or ")), Ok(()));
        assert_eq!(parse(format!("E@({})$", hosts[..1000].join("|"))), Ok(()));
        assert_eq!(parse([r"P@os:\w+-\d{1,3}$"; 50].join(" or ")), Ok(()));
    }
}
