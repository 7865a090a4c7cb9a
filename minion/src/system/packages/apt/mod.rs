//! Packages on Debian and its family, through `apt-get`, `apt-cache` and `dpkg`.

mod policy;
mod run;

use std::cell::OnceCell;
use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use brine_common::url::without_credentials;
use brine_wire::value::Value;
use run::{NO_REGEXES, Output, apt_get, when_unlocked};

use super::sources::Entry;
use super::{
    Inventory, Offer, Options, Package, PackageName, Packages, Presence, Refreshed, Release, Step,
    debian_version,
};
use crate::filesystem::TemporaryDirectory;
use crate::functions::{Tool, Work};

pub(super) struct Apt<'a> {
    work: &'a Work,
    architecture: OnceCell<String>,
}

impl<'a> Apt<'a> {
    pub(super) fn new(work: &'a Work) -> Self {
        Self { work, architecture: OnceCell::new() }
    }

    fn own_architecture(&self) -> Result<&str> {
        if let Some(own) = self.architecture.get() {
            return Ok(own);
        }
        let own = self.work.output(Tool::new("dpkg").arg("--print-architecture"))?;
        Ok(self.architecture.get_or_init(|| own))
    }

    /// Only a package of another architecture than the host's has that in its name.
    fn name(&self, package: &str, architecture: &str) -> Result<String> {
        let is_own = ["all", "", self.own_architecture()?].contains(&architecture);
        Ok(if is_own { package.into() } else { format!("{package}:{architecture}") })
    }

    /// The forms `NAME:ARCH` that dpkg may have for it. A new version can change from one to the other.
    fn qualified(&self, name: &str) -> Result<Vec<String>> {
        Ok(match name.contains(':') {
            true => vec![name.into()],
            false => vec![format!("{name}:{}", self.own_architecture()?), format!("{name}:all")],
        })
    }

    fn has_lists(&self) -> Result<bool> {
        let lists = Tool::new("apt-get").args(["indextargets", "Identifier: Packages"]);
        Ok(!self.work.output(lists)?.is_empty())
    }

    fn apt_get(&self, words: &[String]) -> Result<Output> {
        when_unlocked(self.work, "apt-get", || Ok(apt_get(words, &[])))
    }

    /// The command for the packages as they are now, which another apt may be changing.
    fn install_command(&self, steps: &[Step], options: &Options) -> Result<Tool> {
        let inventory = self.inventory()?;
        let mut words = flags(options);
        let goes_down = |step: &Step| {
            let had = inventory.0.get(&*step.name);
            had.is_some_and(|had| self.compare(&step.version, &had.version).is_lt())
        };
        words.extend(steps.iter().any(goes_down).then(|| "--allow-downgrades".into()));
        let is_held = |step: &Step| inventory.is_held(&step.name);
        words.extend(steps.iter().any(is_held).then(|| "--allow-change-held-packages".into()));
        words.extend(["install".into(), "--".into()]);
        // With its version, a name such as `g++` does not end in what apt takes for an order.
        words.extend(steps.iter().map(|Step { name, version, file }| match file {
            Some(file) => file.to_string_lossy().into_owned(),
            None => format!("{name}={version}"),
        }));
        let mut holds = Vec::new();
        for step in steps {
            let names = self.qualified(&step.name)?;
            if is_held(step) {
                holds.extend(names);
            } else if options.hold {
                holds.extend(names.iter().map(|it| format!("{it} installed {}", step.version)));
            }
        }
        Ok(apt_get(&words, &holds))
    }
}

fn flags(options: &Options) -> Vec<String> {
    let conffiles: &[_] = if options.force_conf_new { &["new"] } else { &["def", "old"] };
    let mut flags =
        Vec::from_iter(conffiles.iter().map(|it| format!("-oDPkg::Options::=--force-conf{it}")));
    flags.extend(options.fromrepo.as_ref().map(default_release));
    flags.extend(options.install_recommends.map(|it| format!("-oAPT::Install-Recommends={it}")));
    flags.extend(options.skip_verify.then(|| "--allow-unauthenticated".into()));
    flags.extend(options.reinstall.then(|| "--reinstall".into()));
    flags
}

fn default_release(release: &Release) -> String {
    format!("-oAPT::Default-Release={release}")
}

impl Packages for Apt<'_> {
    fn inventory(&self) -> Result<Inventory> {
        let format = "${Version} ${Architecture} ${Package} ${Status}\n";
        // The pattern adds the packages that are held and not installed. Status 1 is for no match.
        let ran = self.work.run(Tool::new("dpkg-query").args(["-W", "-f", format, "*"]))?;
        ensure!([0, 1].contains(&ran.verdict), "dpkg-query failed: {}", ran.stderr);
        let mut packages = BTreeMap::new();
        for line in ran.stdout.lines() {
            let words = Vec::from_iter(line.split(' '));
            let [version, architecture, package, wanted, _, status] = words[..] else { continue };
            let presence = match status {
                "not-installed" if wanted == "hold" => Presence::Absent,
                "not-installed" => continue,
                "installed" | "triggers-awaited" | "triggers-pending" => Presence::Installed,
                "config-files" => Presence::Residue,
                _ => Presence::Broken,
            };
            let name = self.name(package, architecture)?;
            let (version, architecture) = (version.into(), architecture.into());
            packages
                .insert(name, Package { version, architecture, presence, held: wanted == "hold" });
        }
        Ok(Inventory(packages))
    }

    fn canonical(&self, name: PackageName, inventory: &Inventory) -> Result<PackageName> {
        if let Some((package, architecture)) = name.split_once(':') {
            return self.name(package, architecture)?.try_into();
        }
        let is_foreign_copy = |it: &String| it.split_once(':').is_some_and(|it| *it.0 == *name);
        // Without lists apt knows no native package, and would take the foreign one for any name.
        if !inventory.0.contains_key(&*name)
            && inventory.0.keys().any(is_foreign_copy)
            && self.has_lists()?
            && let Some(offer) = self.offers(&[&name], None)?.remove(&*name)
        {
            return offer.name.try_into();
        }
        Ok(name)
    }

    fn compare(&self, one: &str, other: &str) -> Ordering {
        debian_version::compare(one, other)
    }

    fn offers(&self, names: &[&str], from: Option<&Release>) -> Result<BTreeMap<String, Offer>> {
        if names.is_empty() {
            return Ok(BTreeMap::new());
        }
        let policy = Tool::new("apt-cache").arg(NO_REGEXES).args(from.map(default_release));
        let text = self.work.output(policy.args(["policy", "--"]).args(names.iter().copied()))?;
        let offers = policy::parse(&text);
        let offer = |name: &&str| {
            let is_foreign = |it: &&Offer| it.name.split_once(':').is_some_and(|it| it.0 == *name);
            let exact = offers.iter().find(|it| it.name == *name);
            Some((name.to_string(), exact.or_else(|| offers.iter().find(is_foreign))?.clone()))
        };
        Ok(names.iter().filter_map(offer).collect())
    }

    fn inspect(&self, file: &Path) -> Result<(String, String)> {
        let format = "--showformat=${Package} ${Architecture} ${Version}";
        let show = Tool::new("dpkg-deb").args([format, "--show", "--"]).arg(file.to_string_lossy());
        let said = self.work.output(show)?;
        let [package, architecture, version] = Vec::from_iter(said.split(' '))[..] else {
            bail!("dpkg-deb describes the package as {said:?}");
        };
        Ok((self.name(package, architecture)?, version.into()))
    }

    fn refresh(&self, valid: Duration) -> Result<Refreshed> {
        let fetched = Path::new("/var/lib/apt/lists").metadata().and_then(|it| it.modified());
        if fetched.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < valid)) {
            return Ok(Refreshed::default());
        }
        let said = self.apt_get(&["update".into()]).context("cannot refresh the package lists")?;
        let source = |line: &str| {
            let (mark, source) = line.split_once(' ')?;
            let outcome = match mark.split_once(':')?.0 {
                "Get" => Value::Bool(true),
                "Hit" => Value::Null,
                "Ign" | "Err" => Value::Bool(false),
                _ => return None,
            };
            Some((without_credentials(source.split(" [").next()?), outcome))
        };
        let sources = said.stdout.lines().filter_map(source).collect();
        Ok(Refreshed { sources, warnings: without_credentials(&said.stderr) })
    }

    fn refresh_only(&self, repository: &Entry) -> Result<String> {
        let directory = TemporaryDirectory::new()?;
        let list = directory.path().join("sources.list");
        std::fs::write(&list, format!("{repository}\n")).context("cannot copy apt's sources")?;
        let said = self.apt_get(&[
            "update".into(),
            "--no-list-cleanup".into(),
            format!("-oDir::Etc::sourcelist={}", list.display()),
            "-oDir::Etc::sourceparts=/dev/null".into(),
            "-oDir::Cache::pkgcache=".into(),
            "-oDir::Cache::srcpkgcache=".into(),
        ])?;
        Ok(without_credentials(&said.stderr))
    }

    fn install(&self, steps: &[Step], options: &Options) -> Result<()> {
        when_unlocked(self.work, "apt-get", || self.install_command(steps, options)).map(drop)
    }

    fn remove(&self, names: &[PackageName], purge: bool) -> Result<()> {
        let mut words = vec![if purge { "purge" } else { "remove" }.to_owned(), "--".into()];
        words.extend(names.iter().map(PackageName::to_string));
        self.apt_get(&words).map(drop)
    }

    fn upgrade(&self, whole: bool, options: &Options) -> Result<()> {
        let mut words = flags(options);
        words.push(if whole { "dist-upgrade" } else { "upgrade" }.into());
        self.apt_get(&words).map(drop)
    }

    fn hold(&self, names: &[&str], held: bool) -> Result<()> {
        if names.is_empty() {
            return Ok(());
        }
        let selection = if held { "hold" } else { "install" };
        let command = || {
            let inventory = self.inventory()?;
            // dpkg refuses a bare name where the package is installed for two architectures.
            let line = |name: &&str| match inventory.0.get(*name) {
                Some(Package { architecture, .. })
                    if !name.contains(':') && !architecture.is_empty() =>
                {
                    format!("{name}:{architecture} {selection}\n")
                }
                _ => format!("{name} {selection}\n"),
            };
            let lines = String::from_iter(names.iter().map(line));
            Ok(Tool::new("dpkg").arg("--set-selections").stdin(lines))
        };
        when_unlocked(self.work, "dpkg", command)?;
        // dpkg only warns of a package that it does not know.
        let inventory = self.inventory()?;
        match names.iter().find(|name| inventory.is_held(name) != held) {
            Some(name) => bail!("dpkg did not set {name} to `{selection}`"),
            None => Ok(()),
        }
    }
}
