//! Ubuntu's personal package archives, which Launchpad hosts.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use brine_system::packages::sources::RepoEntry;

/// The hosts of public and of private archives, followed by their older names.
const HOSTS: [&str; 4] = [
    "ppa.launchpadcontent.net",
    "private-ppa.launchpadcontent.net",
    "ppa.launchpad.net",
    "private-ppa.launchpad.net",
];

pub(super) struct Ppa<'a> {
    owner: &'a str,
    archive: &'a str,
}

impl<'a> Ppa<'a> {
    /// Reads the argument `ppa`, or else a name that begins with `ppa:`.
    pub(super) fn of(name: &'a str, ppa: Option<&'a str>) -> Result<Option<Self>> {
        let Some(text) = ppa.or(name.strip_prefix("ppa:")) else { return Ok(None) };
        let text = text.strip_prefix("ppa:").unwrap_or(text);
        let (owner, archive) = text.split_once('/').unwrap_or((text, "ppa"));
        let archive = archive.strip_prefix("ubuntu/").unwrap_or(archive);
        let is_name = |name: &str| {
            name.starts_with(|it: char| it.is_ascii_alphanumeric())
                && name.chars().all(|it| it.is_ascii_alphanumeric() || "+-.".contains(it))
        };
        ensure!(is_name(owner) && is_name(archive), "`ppa` must be OWNER/ARCHIVE");
        Ok(Some(Self { owner, archive }))
    }

    /// `login` is the `USER:PASSWORD` of a private archive.
    pub(super) fn line(&self, suite: &str, login: Option<&str>) -> String {
        let host = login.map_or(HOSTS[0].to_owned(), |login| format!("{login}@{}", HOSTS[1]));
        format!("deb https://{host}/{}/{}/ubuntu {suite} main", self.owner, self.archive)
    }

    /// Whether an entry is for this archive, as any program may have written it.
    pub(super) fn is_source_of(&self, entry: &RepoEntry) -> bool {
        let path = format!("/{}/{}/ubuntu", self.owner, self.archive);
        entry.location().1.strip_suffix(&path).is_some_and(|host| HOSTS.contains(&host))
    }

    pub(super) fn list_file(&self, suite: &str) -> PathBuf {
        format!("/etc/apt/sources.list.d/{}-{}.list", self.stem(), suite.replace('/', "_")).into()
    }

    pub(super) fn keyring(&self) -> String {
        format!("/etc/apt/keyrings/{}.gpg", self.stem())
    }

    pub(super) fn key_url(&self) -> String {
        let Self { owner, archive } = self;
        format!(
            "https://api.launchpad.net/devel/~{owner}/+archive/ubuntu/{archive}?ws.op=getSigningKeyData"
        )
    }

    /// apt ignores a file with `+` in its name.
    fn stem(&self) -> String {
        format!("{}-ubuntu-{}", self.owner, self.archive).replace(['+', '.'], "_")
    }
}

impl std::fmt::Display for Ppa<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "ppa:{}/{}", self.owner, self.archive)
    }
}

/// The release of Ubuntu that this host is, or is derived from.
pub(super) fn ubuntu_codename() -> Result<String> {
    let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let name = release.lines().find_map(|line| line.strip_prefix("UBUNTU_CODENAME="));
    let name =
        name.context("`ppa` is for Ubuntu; on another host, `dist` must name a release of it")?;
    Ok(name.trim().trim_matches(['"', '\'']).into())
}
