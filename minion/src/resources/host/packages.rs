//! `builtin: packages`: one record for each installed version and architecture of a package.

use anyhow::{Result, bail, ensure};
use brine_wire::value::{Value, json};

use super::package_database::Manager;
use super::{Records, output, output_if};

const DPKG_FORMAT: &str =
    "${Package}\t${Version}\t${Architecture}\t${source:Package}\t${db:Status-Status}\n";
const RPM_FORMAT: &str =
    "%{NAME}\t%|EPOCH?{%{EPOCH}:}|%{VERSION}-%{RELEASE}\t%{ARCH}\t%{SOURCERPM}\tinstalled\n";

/// What a package provides if its versions are installed side by side, as kernels are.
const MULTIVERSION: [&str; 4] = [
    "installonlypkg(kernel)",
    "installonlypkg(kernel-module)",
    "installonlypkg(vm)",
    "multiversion(kernel)",
];

struct Package<'a> {
    name: &'a str,
    version: &'a str,
    arch: &'a str,
    source: &'a str,
    status: &'a str,
}

/// An id has no version, so that an upgrade changes a record and does not replace it. The
/// exception is a package that can have several versions at once.
pub(super) fn list(manager: Manager) -> Result<Records> {
    let records = match manager {
        Manager::Dpkg => dpkg()?,
        Manager::Rpm => rpm()?,
    };
    ensure!(!records.is_empty(), "the package database is missing or lists no package");
    Ok(records)
}

fn dpkg() -> Result<Records> {
    let table = output("dpkg-query", &["--show", "--showformat", DPKG_FORMAT])?;
    let records = parse(&table)?.into_iter().filter_map(|package| {
        let status = match package.status {
            "not-installed" | "config-files" => return None,
            "triggers-awaited" | "triggers-pending" => "installed",
            other => other,
        };
        Some((format!("{}:{}", package.name, package.arch), Package { status, ..package }.grains()))
    });
    Ok(records.collect())
}

fn rpm() -> Result<Records> {
    let table = query_rpm(RPM_FORMAT, &["--all"], |code, stderr| code == 0 && !is_error(stderr))?;
    // The status counts the capabilities that nothing provides.
    let capabilities = [&["--whatprovides"][..], &MULTIVERSION].concat();
    let multiversion = query_rpm("%{NAME}\n", &capabilities, |_, stderr| !is_error(stderr))?;
    let mut packages = parse(&table)?;
    packages.retain(|package| package.name != "gpg-pubkey");
    packages.sort_by_key(|package| (package.name, package.arch));
    let mut records = Records::new();
    for versions in packages.chunk_by(|a, b| (a.name, a.arch) == (b.name, b.arch)) {
        for package @ Package { name, version, arch, source, .. } in versions {
            let id = match versions.len() > 1 || multiversion.lines().any(|it| it == *name) {
                true => format!("{name}-{version}.{arch}"),
                false => format!("{name}.{arch}"),
            };
            // The source is a file, as in `openssl-3.0.7-1.el9.src.rpm`.
            let source = source.rsplitn(3, '-').nth(2).unwrap_or(name);
            records.insert(id, Package { source, ..*package }.grains());
        }
    }
    Ok(records)
}

fn query_rpm(format: &str, which: &[&str], is_success: fn(i32, &str) -> bool) -> Result<String> {
    let query = ["--query", "--nodigest", "--nosignature", "--queryformat", format];
    output_if("rpm", &[&query[..], which].concat(), is_success)
}

/// rpm skips what it cannot read of a damaged database, and may still exit with 0.
fn is_error(stderr: &str) -> bool {
    stderr.lines().any(|line| line.starts_with("error:"))
}

fn parse(table: &str) -> Result<Vec<Package<'_>>> {
    let packages = table.lines().map(|line| match Vec::from_iter(line.split('\t'))[..] {
        [name, version, arch, source, status] => {
            Ok(Package { name, version, arch, source, status })
        }
        _ => bail!("the package manager printed {line:?}, which describes no package"),
    });
    packages.collect()
}

impl Package<'_> {
    fn grains(&self) -> Value {
        let Self { name, version, arch, source, status } = self;
        json!({"name": name, "version": version, "arch": arch, "source": source, "status": status})
    }
}
