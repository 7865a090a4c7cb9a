//! Lists and compares the branches and tags of a remote or a mirror.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;

use super::program::GitCommand;

/// Maps the full name of each branch and tag to an object id.
pub(super) type Refs = BTreeMap<String, String>;

#[derive(Default, PartialEq)]
pub(super) struct RefListing {
    /// Each ref's direct target, which may be a tag object.
    objects: Refs,
    /// Each ref's target after peeling all tag objects.
    pub(super) commits: Refs,
}

impl RefListing {
    pub(super) async fn of_remote(git: &GitCommand<'_>) -> Result<Self> {
        let (url, _) = git.remote.split_url()?;
        let list = ["ls-remote", "--heads", "--tags", "--", &url];
        Ok(Self::parse(&git.run(Path::new("/dev/null"), &list).await?))
    }

    /// Uses `show-ref`, because before git 2.45 `for-each-ref` peels only one tag object.
    /// `show-ref` fails if there are no refs, so that is checked first.
    pub(super) async fn of_repository(git: &GitCommand<'_>, repository: &Path) -> Result<Self> {
        if git.run(repository, &["for-each-ref", "--count=1"]).await?.is_empty() {
            return Ok(Self::default());
        }
        Ok(Self::parse(&git.run(repository, &["show-ref", "--dereference"]).await?))
    }

    /// Finds a ref that a fetch failed to update. `previous` and `self` are the mirror before and
    /// after the fetch, and `before` and `after` are the remote. A ref that moved on the remote
    /// during the fetch only has to differ from its previous value.
    pub(super) fn find_stale_ref(
        &self,
        previous: &Self,
        before: &Self,
        after: &Self,
    ) -> Option<String> {
        let mut names = before.objects.keys().chain(self.objects.keys());
        let is_stale = |name: &&String| {
            let [current, previous, before, after] =
                [self, previous, before, after].map(|it| it.objects.get(*name));
            current != before && current != after && (before == after || current == previous)
        };
        names.find(is_stale).cloned()
    }

    /// Parses lines of an id and a ref name. A name that ends in `^{}` gives a tag's peeled target.
    fn parse(text: &str) -> Self {
        let mut listing = Self::default();
        for (id, name) in text.lines().filter_map(|line| line.split_once(['\t', ' '])) {
            let tag = name.strip_suffix("^{}");
            if tag.is_none() {
                listing.objects.insert(name.to_owned(), id.to_owned());
            }
            listing.commits.insert(tag.unwrap_or(name).to_owned(), id.to_owned());
        }
        listing
    }
}
