//! A short way to write a family of functions that each only hand their arguments on.

/// Declares a module's `FUNCTIONS`. Each entry is a [`Task`](super::Task): its help, its name, a
/// name for the [`Work`](super::Work), its arguments as fields, and a block that gives a `Result` of
/// its answer.
macro_rules! tasks {
    ($(
        $(#[doc = $help:literal])+
        $name:literal ($work:pat $(, $(#[$note:meta])* $field:ident: $type:ty)* $(,)?) $body:block
    )+) => {
        pub(super) const FUNCTIONS: &[super::HostFunction] = &[$({
            #[derive(serde::Deserialize)]
            struct Arguments {
                $($(#[$note])* $field: $type,)*
            }

            fn answer(
                Arguments { $($field),* }: Arguments,
                $work: &super::Work,
            ) -> anyhow::Result<impl serde::Serialize> $body

            impl super::Task for Arguments {
                const NAME: &str = $name;
                const HELP: &str = concat!($($help),+).trim_ascii_start();

                fn run(self, work: &super::Work) -> anyhow::Result<super::Return> {
                    Ok(super::Return::ok(brine_wire::value::to_value(answer(self, work)?)?))
                }
            }

            super::HostFunction::of::<super::Blocking<Arguments>>()
        }),+];
    };
}
pub(super) use tasks;
