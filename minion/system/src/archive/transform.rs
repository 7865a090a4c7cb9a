//! tar's `--transform`, which renames members with sed's `s` command.

use anyhow::{Context, Result, bail, ensure};
use brine_matchers::python_regex::Regex;

pub(super) struct Transform {
    regex: Regex,
    /// In Python's syntax.
    replacement: String,
    is_global: bool,
    /// Whether it also applies to the targets of symlinks.
    pub(super) covers_symlinks: bool,
}

impl Transform {
    /// Parses commands such as `s/^app-[0-9.]*/app/`, with `;` between them.
    pub(super) fn parse_all(mut text: &str) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        while !text.is_empty() {
            let malformed = "expected s/REGEX/REPLACEMENT/FLAGS";
            let mut rest = text.strip_prefix('s').context(malformed)?.chars();
            let delimiter = rest.next().context(malformed)?;
            let mut part = || {
                // Each character, and whether a backslash precedes it.
                let mut part = Vec::new();
                loop {
                    match rest.next()? {
                        '\\' => part.push(rest.next().map(|c| (c, c != delimiter))?),
                        c if c == delimiter => return Some(part),
                        c => part.push((c, false)),
                    }
                }
            };
            let (pattern, replacement) = part().zip(part()).context(malformed)?;
            let flags;
            (flags, text) = rest.as_str().split_once(';').unwrap_or((rest.as_str(), ""));
            ensure!(
                flags.chars().all(|c| "gixrshS".contains(c)),
                "the flags `{flags}` are not supported"
            );
            let case = if flags.contains('i') { "(?i)" } else { "" };
            all.push(Self {
                regex: Regex::new(
                    &(case.to_owned() + &python_pattern(&pattern, flags.contains('x'))?),
                )?,
                replacement: python_replacement(&replacement)?,
                is_global: flags.contains('g'),
                covers_symlinks: !flags.contains('S'),
            });
        }
        Ok(all)
    }

    pub(super) fn apply(&self, name: &[u8]) -> Result<Vec<u8>> {
        let name = str::from_utf8(name).ok().context("`--transform` needs names in UTF-8")?;
        self.regex.replace(name, &self.replacement, usize::from(!self.is_global)).map(Into::into)
    }
}

fn python_pattern(pattern: &[(char, bool)], is_extended: bool) -> Result<String> {
    let mut python = String::new();
    for &(c, is_escaped) in pattern {
        // In a basic regex these are operators only after a backslash.
        let is_reversed = !is_extended && "(){}+?|".contains(c);
        python.extend((is_escaped != is_reversed).then_some('\\').into_iter().chain([c]));
    }
    ensure!(!python.contains("[:"), "classes such as `[:digit:]` are not supported");
    Ok(python)
}

fn python_replacement(replacement: &[(char, bool)]) -> Result<String> {
    let mut python = String::new();
    for &piece in replacement {
        match piece {
            ('&', false) => python += r"\g<0>",
            (group @ '0'..='9', true) => python += &format!(r"\g<{group}>"),
            ('\\', true) => python += r"\\",
            (c, true) if c.is_ascii_alphabetic() => bail!("`\\{c}` is not supported"),
            (c, _) => python.push(c),
        }
    }
    Ok(python)
}
