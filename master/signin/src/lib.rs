//! Turns credentials into a user's name and groups, with htpasswd files, PAM, LDAP or OpenID
//! Connect. What the user may then do is for the access rules to say.

mod authenticator;
mod digest;
mod htpasswd;
mod ldap;
mod loopback;
mod oidc;
mod outcome;
mod pam;
mod recent;
mod section;
mod slots;
mod sources;
mod throttle;

pub use authenticator::Authenticator;
pub use oidc::{Callback, Redirect, is_provider_token};
pub use outcome::{Identity, Refusal};
pub use pam::{PAM_CHILD_FLAG, run_pam_child};
pub use sources::{RELOADABLE, Sources};
