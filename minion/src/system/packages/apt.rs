//! Packages on Debian and its family, through `apt-get`, `apt-cache` and `dpkg`.

use std::cell::OnceCell;
use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use brine_wire::value::{Map, Value};
use nix::unistd::Uid;

use super::{
    Inventory, Offer, Options, Package, PackageName, Packages, Presence, Release, Step,
    debian_version,
};
use crate::functions::{Tool, Work};
use crate::system::services::systemd_is_booted;
use crate::system::without_credentials;

/// How long another program, such as the daily upgrade, may keep apt's locks.
const LOCK_PATIENCE: Duration = Duration::from_secs(15 * 60);

const NO_QUESTIONS: [(&str, &str); 4] = [
    ("DEBIAN_FRONTEND", "noninteractive"),
    ("APT_LISTBUGS_FRONTEND", "none"),
    ("APT_LISTCHANGES_FRONTEND", "none"),
    ("UCF_FORCE_CONFFOLD", "1"),
];

/// Otherwise a name with a `.` or `+` that apt does not know is tried as a regular expression.
const NO_REGEXES: &str = "-oAPT::Cmd::Pattern-Only=true";

pub(super) struct Apt<'a> {
    work: &'a Work,
    architecture: OnceCell<String>,
}

impl<'a> Apt<'a> {
    pub(super) fn new(work: &'a Work) -> Self {
        Self { work, architecture: OnceCell::new() }
    }

    /// Only a package of another architecture than the host's has that in its name.
    fn name(&self, package: &str, architecture: &str) -> Result<String> {
        if self.architecture.get().is_none() {
            let own = self.work.output(Tool::new("dpkg").arg("--print-architecture"))?;
            self.architecture.get_or_init(|| own);
        }
        let is_own = ["all", ""].contains(&architecture)
            || self.architecture.get().is_some_and(|own| own == architecture);
        Ok(if is_own { package.into() } else { format!("{package}:{architecture}") })
    }

    /// A dpkg that is killed leaves packages broken. So apt gets a session and a cgroup of its own,
    /// and outlives both a job that is stopped and a minion that a package restarts.
    fn apt_get(&self, words: &[String]) -> Result<String> {
        let began = Instant::now();
        loop {
            let mut tool = match systemd_is_booted() && Uid::effective().is_root() {
                true => Tool::new("systemd-run").args(["--scope", "--quiet", "--", "setsid"]),
                false => Tool::new("setsid"),
            };
            tool = NO_QUESTIONS.iter().fold(tool, |tool, (name, value)| tool.env(name, value));
            tool = tool.args(["--wait", "apt-get", "-q", "-y", NO_REGEXES]).args(words);
            let ran = self.work.run(tool)?;
            if ran.succeeded() {
                return Ok(ran.stdout);
            }
            if !ran.stderr.contains("Could not get lock") || began.elapsed() > LOCK_PATIENCE {
                // Unmet dependencies and the words of a package's scripts are in the output.
                let lines = Vec::from_iter(ran.stdout.lines());
                let end = lines[lines.len().saturating_sub(15)..].join("\n");
                bail!(
                    "apt-get failed:\n{}",
                    without_credentials(&format!("{end}\n{}", ran.stderr))
                );
            }
            self.work.sleep(Duration::from_secs(1))?;
        }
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
        let format = "${Status} ${Package} ${Architecture} ${Version}\n";
        let table = self.work.output(Tool::new("dpkg-query").args(["-W", "-f", format]))?;
        let mut packages = BTreeMap::new();
        for line in table.lines() {
            let words = Vec::from_iter(line.split(' '));
            let [wanted, _, status, package, architecture, version] = words[..] else { continue };
            let presence = match status {
                "not-installed" => continue,
                "installed" | "triggers-awaited" | "triggers-pending" => Presence::Installed,
                "config-files" => Presence::Residue,
                _ => Presence::Broken,
            };
            let entry = Package { version: version.into(), presence, held: wanted == "hold" };
            packages.insert(self.name(package, architecture)?, entry);
        }
        Ok(Inventory(packages))
    }

    fn canonical(&self, name: PackageName) -> Result<PackageName> {
        let Some((package, architecture)) = name.split_once(':') else { return Ok(name) };
        self.name(package, architecture)?.try_into()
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
        let mut offers: Vec<(String, Offer)> = Vec::new();
        for line in text.lines() {
            let indent = line.len() - line.trim_start_matches([' ', '*']).len();
            let words = Vec::from_iter(line[indent..].split(' '));
            match (indent, &words[..], offers.last_mut()) {
                (0, [name], _) => {
                    offers.push((name.trim_end_matches(':').into(), Offer::default()))
                }
                (2, ["Candidate:", version], Some((_, offer))) if *version != "(none)" => {
                    offer.candidate = Some((*version).into());
                }
                (5, [version, _priority], Some((_, offer))) => {
                    offer.versions.push((*version).into())
                }
                _ => {}
            }
        }
        Ok(offers.into_iter().collect())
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

    fn refresh(&self, valid: Duration) -> Result<Map> {
        let fetched = Path::new("/var/lib/apt/lists").metadata().and_then(|it| it.modified());
        if fetched.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < valid)) {
            return Ok(Map::new());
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
        Ok(said.lines().filter_map(source).collect())
    }

    fn install(&self, steps: &[Step], options: &Options) -> Result<()> {
        let inventory = self.inventory()?;
        let mut words = flags(options);
        let goes_down = |step: &Step| {
            let had = inventory.0.get(&*step.name);
            had.is_some_and(|had| self.compare(&step.version, &had.version).is_lt())
        };
        words.extend(steps.iter().any(goes_down).then(|| "--allow-downgrades".into()));
        words.extend(["install".into(), "--".into()]);
        // With its version, a name such as `g++` does not end in what apt takes for an order.
        words.extend(steps.iter().map(|Step { name, version, file }| match file {
            Some(file) => file.to_string_lossy().into_owned(),
            None => format!("{name}={version}"),
        }));
        let names = steps.iter().map(|step| &*step.name);
        let held = Vec::from_iter(names.filter(|name| inventory.is_held(name)));
        self.hold(&held, false)?;
        let ended = self.apt_get(&words);
        ended.and(self.hold(&held, true))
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
        let lines = String::from_iter(names.iter().map(|name| format!("{name} {selection}\n")));
        self.work.output(Tool::new("dpkg").arg("--set-selections").stdin(lines)).map(drop)
    }
}
