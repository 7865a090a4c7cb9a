//! The host's default locale, and the locales that it has generated.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use brine_runtime::process::which;

use crate::command::SystemCommand;
use crate::line_file::LineFile;
use crate::{Exec, check_characters, checked_text};

const DEBIAN_FILE: &str = "/etc/default/locale";
const SYSTEMD_FILE: &str = "/etc/locale.conf";

/// On SUSE, a value of `RC_LANG` in this file overrides systemd's.
const SUSE_FILE: &str = "/etc/sysconfig/language";

const SUPPORTED: &str = "/usr/share/i18n/SUPPORTED";

checked_text!(
    /// The name of a locale, such as `de_DE.UTF-8`.
    Locale,
    |text| check_name(text)
);

checked_text!(
    /// The name of a locale, which may be followed by its character set, as in `de_DE ISO-8859-1`.
    Definition,
    |text| text.splitn(2, ' ').try_for_each(check_name)
);

fn check_name(text: &str) -> Result<()> {
    check_characters(text, "a locale", "-_.@")
}

/// The files that set the default locale, each with its variable. The first one decides.
fn settings(ctx: &dyn Exec) -> Result<Vec<(&'static str, &'static str)>> {
    let is_debian = Path::new("/etc/debian_version").exists();
    let overrides =
        LineFile::open(ctx, SUSE_FILE)?.variable("RC_LANG").is_some_and(|it| !it.is_empty());
    let all = [
        overrides.then_some((SUSE_FILE, "RC_LANG")),
        is_debian.then_some((DEBIAN_FILE, "LANG")),
        (!is_debian || Path::new(SYSTEMD_FILE).exists()).then_some((SYSTEMD_FILE, "LANG")),
    ];
    Ok(all.into_iter().flatten().collect())
}

/// Empty if none is set.
pub fn default_locale(ctx: &dyn Exec) -> Result<String> {
    for (path, variable) in settings(ctx)? {
        if let Some(locale) = LineFile::open(ctx, path)?.variable(variable) {
            return Ok(locale.into());
        }
    }
    Ok(String::new())
}

pub fn set_default_locale(ctx: &dyn Exec, locale: &Locale) -> Result<()> {
    for (path, variable) in settings(ctx)? {
        let mut file = LineFile::open(ctx, path)?;
        file.set_variable(variable, locale);
        file.save()?;
    }
    Ok(())
}

pub fn available(ctx: &dyn Exec) -> Result<Vec<String>> {
    Ok(ctx.output(SystemCommand::new("locale").arg("-a"))?.lines().map(String::from).collect())
}

/// The parts of `language_TERRITORY.codeset@modifier charset`. A missing part is empty.
struct Parts<'a> {
    language: &'a str,
    codeset: &'a str,
    modifier: &'a str,
    charset: &'a str,
}

impl<'a> Parts<'a> {
    fn of(text: &'a str) -> Self {
        let (name, charset) = text.trim().split_once(' ').unwrap_or((text.trim(), ""));
        let (name, modifier) = name.split_at(name.find('@').unwrap_or(name.len()));
        let (language, codeset) = name.split_once('.').unwrap_or((name, ""));
        Self { language, codeset, modifier, charset: charset.trim() }
    }

    fn is_named(&self, language: &str, codeset: &str, modifier: &str) -> bool {
        self.language.eq_ignore_ascii_case(language)
            && is_same_codeset(self.codeset, codeset)
            && self.modifier == modifier
    }

    /// Whether a line of `SUPPORTED` or `locale.gen` generates this locale.
    fn is_generated_by(&self, line: &str) -> bool {
        let Parts { language, codeset, modifier, charset } = Parts::of(line);
        !charset.is_empty()
            && (self.charset.is_empty() || is_same_codeset(self.charset, charset))
            && [codeset, charset].iter().any(|codeset| self.is_named(language, codeset, modifier))
    }
}

/// glibc lists `UTF-8` as `utf8`.
fn is_same_codeset(a: &str, b: &str) -> bool {
    a.replace('-', "").eq_ignore_ascii_case(&b.replace('-', ""))
}

impl Definition {
    pub fn is_available(&self, ctx: &dyn Exec) -> Result<bool> {
        let wanted = Parts::of(self);
        let all = available(ctx)?;
        let mut all = all.iter().map(|name| Parts::of(name));
        Ok(all.any(|it| wanted.is_named(it.language, it.codeset, it.modifier)))
    }

    pub fn generate(&self, ctx: &dyn Exec) -> Result<()> {
        let command = match which("locale-gen".as_ref()) {
            Some(_) => self.enable_in_locale_gen(ctx)?,
            None => self.localedef()?,
        };
        // Both programs' statuses are unreliable: one hides errors, and one counts warnings.
        let output = ctx.run(command)?;
        ensure!(self.is_available(ctx)?, "cannot generate the locale {self}: {}", output.stderr);
        Ok(())
    }

    /// Debian deletes the locales that are not in `/etc/locale.gen` at each upgrade.
    fn enable_in_locale_gen(&self, ctx: &dyn Exec) -> Result<SystemCommand> {
        let wanted = Parts::of(self);
        let supported =
            fs::read_to_string(SUPPORTED).with_context(|| format!("cannot read {SUPPORTED}"))?;
        let line = supported.lines().find(|line| wanted.is_generated_by(line));
        let line = line.with_context(|| format!("the locale {self} is not in {SUPPORTED}"))?;
        let mut file = LineFile::open(ctx, "/etc/locale.gen")?;
        if !file.lines.iter().any(|it| it.trim() == line) {
            file.set(&|it| it.trim_start_matches(['#', ' ']).trim_end() == line, line.into());
            file.save()?;
        }
        Ok(SystemCommand::new("locale-gen").arg("--keep-existing"))
    }

    fn localedef(&self) -> Result<SystemCommand> {
        let Parts { language, codeset, modifier, charset } = Parts::of(self);
        let charset = if charset.is_empty() { codeset } else { charset };
        ensure!(!charset.is_empty(), "name the character set too, as in {language}.UTF-8");
        let charset = if is_same_codeset(charset, "UTF-8") { "UTF-8" } else { charset };
        let (source, name) = ([language, modifier].concat(), self.split(' ').take(1));
        Ok(SystemCommand::new("localedef")
            .args(["-c", "-i", &source, "-f", charset, "--"])
            .args(name))
    }
}
