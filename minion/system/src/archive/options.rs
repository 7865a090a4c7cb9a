//! The options of tar and unzip that are understood. Neither program is run, because they differ
//! between versions in what they let a member overwrite.

use anyhow::{Context, Result, bail};
use brine_matchers::Pattern;
use brine_runtime::config::Secret;

use super::Format;
use super::transform::Transform;
use crate::command::split_words;

pub struct Options {
    pub format: Format,
    pub password: Option<Secret>,
    /// The number of leading components to remove from each name.
    pub strip: usize,
    /// Whether members get the modes in the archive, and not the default ones.
    pub uses_modes: bool,
    /// A command that decompresses its input, for a compression that is not recognized.
    pub decompressor: Vec<String>,
    /// The members to extract, each with what is below it. If empty, all are extracted.
    pub(super) selected: Vec<(String, Pattern)>,
    excluded: Vec<Pattern>,
    is_anchored: Option<bool>,
    pub(super) transforms: Vec<Transform>,
    /// Puts every file directly in the destination.
    pub(super) flattens: bool,
    pub(super) applies_umask: bool,
    pub(super) uses_owners: bool,
    pub(super) uses_owner_names: bool,
    pub(super) uses_times: bool,
    pub(super) keeps_old_files: bool,
    pub(super) keeps_old_directories: bool,
}

impl Options {
    /// `text` has options of tar or of unzip, according to `format`.
    pub fn parse(format: Format, text: &str) -> Result<Self> {
        let mut options = Self {
            format,
            password: None,
            strip: 0,
            uses_modes: true,
            decompressor: Vec::new(),
            selected: Vec::new(),
            excluded: Vec::new(),
            is_anchored: None,
            transforms: Vec::new(),
            flattens: false,
            applies_umask: false,
            uses_owners: true,
            uses_owner_names: true,
            uses_times: true,
            keeps_old_files: false,
            keeps_old_directories: false,
        };
        let words = split_words(text).context("`options` cannot be split into words")?;
        match format {
            Format::Tar => options.read_tar(words)?,
            Format::Zip => options.read_unzip(words)?,
        }
        Ok(options)
    }

    pub fn exclude(&mut self, pattern: &str) {
        self.excluded.push(Pattern::glob(pattern.trim_end_matches('/')));
    }

    fn select(&mut self, name: &str) {
        self.selected.push((name.into(), Pattern::glob(name.trim_end_matches('/'))));
    }

    fn read_tar(&mut self, mut words: Vec<String>) -> Result<()> {
        // As in `tar xzf`, the first word is a group of options even without a dash.
        if let Some(first) = words.first_mut().filter(|it| !it.starts_with('-')) {
            first.insert(0, '-');
        }
        let mut words = words.into_iter();
        while let Some(word) = words.next() {
            if word.starts_with("--") {
                let (name, value) =
                    word.split_once('=').map_or((&*word, None), |it| (it.0, Some(it.1)));
                self.set_tar(name, &mut || value.map(String::from).or_else(|| words.next()))?;
            } else if let Some(letters) = word.strip_prefix('-') {
                for letter in letters.chars() {
                    self.set_tar(&format!("-{letter}"), &mut || words.next())?;
                }
            } else {
                self.select(&word);
            }
        }
        Ok(())
    }

    fn set_tar(&mut self, name: &str, next: &mut dyn FnMut() -> Option<String>) -> Result<()> {
        let mut value = || next().with_context(|| format!("`{name}` in `options` needs a value"));
        match name {
            "--strip" | "--strip-component" | "--strip-components" => {
                let count = value()?.parse().ok();
                self.strip = count.with_context(|| format!("`{name}` needs a number"))?;
            }
            "--exclude" => self.exclude(&value()?),
            "--transform" | "--xform" => {
                let transforms = Transform::parse_all(&value()?);
                self.transforms.extend(
                    transforms.with_context(|| format!("cannot use `{name}` in `options`"))?,
                );
            }
            "--anchored" | "--no-anchored" => self.is_anchored = Some(name == "--anchored"),
            "-I" | "--use-compress-program" => {
                self.decompressor = split_words(&value()?)?;
                self.decompressor.push("-d".into());
            }
            "-o" | "--no-same-owner" => self.uses_owners = false,
            "--numeric-owner" => self.uses_owner_names = false,
            "--no-same-permissions" => self.applies_umask = true,
            "-m" | "--touch" => self.uses_times = false,
            "--skip-old-files" => (self.keeps_old_files, self.keeps_old_directories) = (true, true),
            "--no-overwrite-dir" => self.keeps_old_directories = true,
            // The compression is recognized by the content.
            "-a" | "-j" | "-J" | "-z" | "-Z" | "--auto-compress" | "--bzip2" | "--gunzip"
            | "--gzip" | "--lzip" | "--lzma" | "--ungzip" | "--xz" | "--zstd" => {}
            // These ask for what happens anyway.
            "-f"
            | "-p"
            | "-v"
            | "-x"
            | "--extract"
            | "--overwrite"
            | "--preserve-permissions"
            | "--same-owner"
            | "--same-permissions"
            | "--verbose"
            | "--wildcards" => {}
            // These have no effect on what tar extracts.
            "--group" | "--owner" | "--warning" => drop(value()?),
            _ => bail!("tar's option `{name}` is not supported in `options`"),
        }
        Ok(())
    }

    fn read_unzip(&mut self, words: Vec<String>) -> Result<()> {
        self.is_anchored = Some(true);
        let mut excludes = false;
        for word in words {
            match word.strip_prefix('-') {
                None if excludes => self.exclude(&word),
                None => self.select(&word),
                Some(letters) => {
                    for letter in letters.chars() {
                        match letter {
                            'j' => self.flattens = true,
                            'n' => {
                                (self.keeps_old_files, self.keeps_old_directories) = (true, true)
                            }
                            'x' => excludes = true,
                            'o' | 'q' => {}
                            _ => bail!("unzip's option `-{letter}` is not supported in `options`"),
                        }
                    }
                }
            }
        }
        Ok(())
    }

    /// Whether to extract the member `name`. Sets the flag of each selection that matches it.
    pub(super) fn includes(&self, name: &str, matched: &mut [bool]) -> Result<bool> {
        let mut is_selected = self.selected.is_empty();
        for ((_, pattern), flag) in self.selected.iter().zip(matched) {
            if covers(pattern, name, self.is_anchored.unwrap_or(true))? {
                (is_selected, *flag) = (true, true);
            }
        }
        for pattern in &self.excluded {
            is_selected &= !covers(pattern, name, self.is_anchored.unwrap_or(false))?;
        }
        Ok(is_selected)
    }
}

/// Whether `pattern` matches `name` or a parent of it. Unless anchored, the match may start after
/// any slash.
fn covers(pattern: &Pattern, name: &str, is_anchored: bool) -> Result<bool> {
    let slashes = || name.match_indices('/').map(|(index, _)| index);
    for start in [0].into_iter().chain(slashes().map(|it| it + 1).filter(|_| !is_anchored)) {
        for end in slashes().chain([name.len()]).filter(|end| *end > start) {
            if pattern.matches(&name[start..end])? {
                return Ok(true);
            }
        }
    }
    Ok(false)
}
