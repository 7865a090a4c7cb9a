//! The `pkg.*` functions that read and change repositories.

use anyhow::{Context, Result, ensure};
use brine_runtime::arguments::Keywords;
use brine_system::packages::sources::{AptSources, RepoEntry};
use brine_system::packages::{Kind, RepoId, RepoSettings, RpmRepos};
use brine_wire::value::{Map, Value, json};

use crate::exec::{BlockingContext, functions};

functions! {
    /// Returns the configured repositories: apt's entries by URI, and the others by id.
    "pkg.list_repos"(ctx) {
        let (kind, mut all) = (Kind::of_host()?, Map::new());
        if kind == Kind::Apt {
            for (file, entry) in AptSources::read(ctx, &[])?.entries() {
                if let Value::Array(entries) = all.entry(&entry.uri).or_insert(json!([])) {
                    entries.push(entry.describe(file));
                }
            }
            return Ok(all);
        }
        let repos = RpmRepos::new(ctx, kind)?;
        for repo in repos.list()? {
            let mut options = repos.describe(&repo);
            options.insert("file", repo.file.to_string_lossy().into());
            all.insert(repo.id, options.into());
        }
        Ok(all)
    }

    /// Returns one repository, given by its id or for apt by its line, or an empty map.
    "pkg.get_repo"(ctx, repo: String) {
        let kind = Kind::of_host()?;
        let found = if kind == Kind::Apt {
            let wanted = RepoEntry::parse(&repo).context("`repo` is not an entry of a sources list")?;
            let sources = AptSources::read(ctx, &[])?;
            let found = sources.entries().find(|(_, entry)| entry.shares_a_component(&wanted));
            found.map(|(file, entry)| entry.describe(file))
        } else {
            let repos = RpmRepos::new(ctx, kind)?;
            repos.list()?.iter().find(|it| it.id == repo).map(|it| repos.describe(it).into())
        };
        Ok(found.unwrap_or(json!({})))
    }

    /// Adds or changes a repository of dnf, yum or zypper, and returns it. The keywords are its
    /// options, and an empty one is removed.
    "pkg.mod_repo"(ctx, repo: String, kwargs: Keywords) {
        let (repos, kind) = rpm_repos(ctx, "managed")?;
        let arguments = kwargs.0.into_iter().map(|(name, argument)| (name, argument.value));
        let id = RepoId::try_from(repo)?;
        repos.configure(&id, &RepoSettings::new(kind, arguments.collect())?, false)?;
        let repo = repos.list()?.into_iter().find(|it| it.id == *id).context("the repository is gone")?;
        let (options, file) = (repos.describe(&repo), repo.file.to_string_lossy());
        let id = repo.id.as_str();
        Ok(if kind == Kind::Zypper { options.into() } else { json!({file: {id: options}}) })
    }

    /// Removes a repository of dnf, yum or zypper.
    "pkg.del_repo"(ctx, repo: String) {
        let files = rpm_repos(ctx, "absent")?.0.remove(&repo, false)?;
        let file = files.first().with_context(|| format!("there is no repository {repo}"))?;
        Ok(format!("Removed the repository {repo} from {}", file.display()))
    }
}

/// `state` is the `pkgrepo` state that does the same for apt.
fn rpm_repos<'a>(ctx: &'a BlockingContext, state: &str) -> Result<(RpmRepos<'a>, Kind)> {
    let kind = Kind::of_host()?;
    ensure!(kind != Kind::Apt, "with apt, use `state.single pkgrepo.{state}`");
    Ok((RpmRepos::new(ctx, kind)?, kind))
}
