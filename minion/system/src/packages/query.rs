//! Queries of the package database and cache that change nothing and need no repository.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use brine_wire::value::{Map, Value, json};

use super::{InstallStatus, Inventory, Kind, Package, PackageManager};
use crate::Exec;
use crate::command::SystemCommand;

/// The keys of `pkg.info_installed`, each with the expression that the program expands for it.
const DPKG_FIELDS: [(&str, &str); 11] = [
    ("name", "${Package}"),
    ("version", "${Version}"),
    ("architecture", "${Architecture}"),
    ("source", "${source:Package}"),
    ("group", "${Section}"),
    ("packager", "${Maintainer}"),
    ("vendor", "${Origin}"),
    ("url", "${Homepage}"),
    ("size", "${Size}"),
    ("install_date", "${db-fsys:Last-Modified}"),
    ("description", "${Description}"),
];
const RPM_FIELDS: [(&str, &str); 18] = [
    ("version", "%{VERSION}"),
    ("release", "%{RELEASE}"),
    ("epoch", "%{EPOCH}"),
    ("arch", "%{ARCH}"),
    ("source", "%{SOURCERPM}"),
    ("group", "%{GROUP}"),
    ("packager", "%{PACKAGER}"),
    ("vendor", "%{VENDOR}"),
    ("url", "%{URL}"),
    ("license", "%{LICENSE}"),
    ("size", "%{LONGSIZE}"),
    ("build_host", "%{BUILDHOST}"),
    ("build_date", "%{BUILDTIME}"),
    ("build_date_time_t", "%{BUILDTIME}"),
    ("install_date", "%{INSTALLTIME}"),
    ("install_date_time_t", "%{INSTALLTIME}"),
    ("summary", "%{SUMMARY}"),
    ("description", "%{DESCRIPTION}"),
];

/// The details of installed packages, by name. `names` must be in the inventory.
pub fn details(ctx: &dyn Exec, kind: Kind, names: &[&str]) -> Result<Map> {
    if names.is_empty() {
        return Ok(Map::new());
    }
    let (program, flags, name, fields) = match kind {
        Kind::Apt => ("dpkg-query", ["--show", "--showformat"], "${Package}", &DPKG_FIELDS[..]),
        _ => ("rpm", ["--query", "--queryformat"], "%{NAME}", &RPM_FIELDS[..]),
    };
    // ASCII's unit and record separators, since a description has several lines.
    let format = fields.iter().fold(format!("\x1e{name}"), |all, field| all + "\x1f" + field.1);
    let query = SystemCommand::new(program).args(flags).args([&format, "--"]).args(names.to_vec());
    let describe = |record: &str| {
        let (name, values) = record.split_once('\x1f')?;
        let values = fields.iter().zip(values.split('\x1f'));
        let values = values.filter(|(_, text)| !["", "(none)"].contains(text));
        let values = values.map(|((key, _), text)| match text.parse() {
            Ok(seconds) if key.ends_with("_date") => (*key, iso_time(seconds).into()),
            Ok(seconds) if key.ends_with("_time_t") => (*key, Value::from(seconds)),
            _ => (*key, text.into()),
        });
        Some((name.to_owned(), Value::from_iter(values)))
    };
    Ok(ctx.output(query)?.split('\x1e').filter_map(describe).collect())
}

fn iso_time(seconds: i64) -> String {
    jiff::Timestamp::from_second(seconds).map(|it| it.to_string()).unwrap_or_default()
}

/// The package that installed a file, or empty text.
pub fn owner(ctx: &dyn Exec, kind: Kind, path: &str) -> Result<String> {
    ensure!(path.starts_with('/'), "{path:?} is not an absolute path");
    let output = ctx.run(match kind {
        Kind::Apt => SystemCommand::new("dpkg-query").args(["--search", path]),
        _ => SystemCommand::new("rpm").args([
            "--query",
            "--queryformat",
            "%{NAME}\n",
            "--file",
            path,
        ]),
    })?;
    let line =
        output.stdout.lines().find(|line| output.succeeded() && !line.contains("diversion "));
    Ok(line.and_then(|line| line.split([':', ',']).next()).unwrap_or_default().into())
}

/// The paths that an installed package has.
pub fn files(ctx: &dyn Exec, kind: Kind, name: &str) -> Result<Vec<String>> {
    let printed = ctx.output(match kind {
        Kind::Apt => SystemCommand::new("dpkg-query").args(["--listfiles", "--", name]),
        _ => SystemCommand::new("rpm").args(["--query", "--list", "--", name]),
    })?;
    Ok(printed.lines().filter(|line| line.starts_with('/')).map(str::to_owned).collect())
}

/// A package file in the package manager's cache.
pub struct Download {
    pub name: String,
    pub version: String,
    path: PathBuf,
}

impl Download {
    /// The details that `pkg.list_downloaded` returns.
    pub fn describe(&self) -> Result<Value> {
        let status = self.path.metadata()?;
        Ok(json!({
            "path": self.path.to_string_lossy(),
            "size": status.len(),
            "creation_date_time_t": status.ctime(),
            "creation_date_time": iso_time(status.ctime()).trim_end_matches('Z'),
        }))
    }
}

/// A file that is damaged, or still being downloaded, is left out.
pub fn downloads(packages: &dyn PackageManager) -> Vec<Download> {
    let (directories, extension): (&[_], _) = match packages.kind() {
        Kind::Apt => (&["apt/archives"], "deb"),
        Kind::Dnf => (&["dnf", "libdnf5", "yum"], "rpm"),
        Kind::Zypper => (&["zypp/packages"], "rpm"),
    };
    let mut pending = Vec::from_iter(directories.iter().map(|it| Path::new("/var/cache").join(it)));
    let mut all = Vec::new();
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            let path = entry.path();
            if entry.file_type().is_ok_and(|it| it.is_dir()) {
                pending.extend((!path.ends_with("partial")).then_some(path));
            } else if path.extension() == Some(extension.as_ref())
                && let Ok((name, version)) = packages.inspect(&path)
            {
                all.push(Download { name, version, path });
            }
        }
    }
    all.sort_by(|one, other| packages.compare(&one.version, &other.version));
    all
}

/// The [`downloads`] as if they were installed, for planning which are missing.
pub fn downloaded(packages: &dyn PackageManager) -> Inventory {
    let mut inventory = Inventory::default();
    for Download { name, version, .. } in downloads(packages) {
        let new = || Package::without_versions("", InstallStatus::Installed);
        inventory.0.entry(name).or_insert_with(new).versions.push(version);
    }
    inventory
}
