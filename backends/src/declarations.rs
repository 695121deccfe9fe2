//! Hand-written declarations of C libraries, and the means to hold them to the vendors' headers.

/// Each has its name in C.
macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)+) => {
        $(#[allow(non_upper_case_globals)] pub const $name: $type = $value;)+
        #[cfg(test)]
        fn constant_claims() -> Vec<String> {
            vec![$(format!("{} == {}ull", stringify!($name), $name as i128)),+]
        }
    };
}
pub(crate) use constants;

/// Fields have their names in C, but for unused ones, which start with `_`. A structure that the
/// library reads or fills is `whole`; others stop at their last used field.
macro_rules! structures {
    ($($name:ident = $c:literal $($whole:ident)? { $($field:ident: $type:ty),+ $(,)? })+) => {
        $(
            #[repr(C)]
            #[allow(non_snake_case)]
            pub struct $name { $(pub $field: $type),+ }
        )+
        #[cfg(test)]
        fn structure_claims() -> Vec<String> {
            let mut claims = Vec::new();
            $(
                let ($($whole,)?) = ($({ _ = stringify!($whole); size_of::<$name>() },)?);
                $(claims.push(format!("sizeof({}) == {}", $c, $whole));)?
                $(claims.extend($crate::declarations::field_claim(
                    $c, stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>(),
                ));)+
            )+
            claims
        }
    };
}
pub(crate) use structures;

/// A table of functions that return a status, unless they say otherwise. `as` gives another name in C.
macro_rules! functions {
    ($table:ident { $($name:ident $(as $c:ident)? ($($type:ty),* $(,)?) $(-> $result:ty)?;)+ }) => {
        #[allow(non_snake_case)]
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($type),*) -> $crate::declarations::functions!(@first $($result,)? std::ffi::c_int),)+
        }

        impl $table {
            pub fn load(library: &'static ringwright_os::libraries::Library) -> Result<Self, String> {
                Ok(Self {$(
                    // SAFETY: a test holds this type to the header, and the library stays loaded.
                    $name: *unsafe { library.get([$(stringify!($c),)? stringify!($name)][0]) }
                        .map_err(|_| format!("it has no {}", [$(stringify!($c),)? stringify!($name)][0]))?,
                )+})
            }

            #[cfg(test)]
            pub fn claims() -> Vec<String> {
                use $crate::declarations::{Shape, signature_claim};
                vec![$(signature_claim(
                    [$(stringify!($c),)? stringify!($name)][0],
                    &[<$crate::declarations::functions!(@first $($result,)? std::ffi::c_int)>::CODE, $(<$type>::CODE),*],
                )),+]
            }
        }
    };
    (@first $first:ty $(, $rest:ty)?) => { $first };
}
#[cfg(test)]
pub use checks::*;
pub(crate) use functions;

#[cfg(test)]
mod checks {
    use std::ffi::c_void;
    use std::io::Write;
    use std::process::{Command, Stdio};

    /// A value's size; for a pointer to anything larger than a byte, 10,000 more than that thing's.
    pub trait Shape: Sized {
        const CODE: usize = size_of::<Self>();
    }

    const SHAPES: &str = "#include <cstddef>\n#include <type_traits>
        template <class T, class = void> constexpr size_t pointee = 0;
        template <class T> constexpr size_t pointee<T, std::enable_if_t<std::is_object_v<T> && sizeof(T)>> = sizeof(T);
        template <class T> constexpr size_t code = std::is_floating_point_v<T> ? 0 : sizeof(T);
        template <class T> constexpr size_t code<T*> = pointee<T> > 1 ? 10000 + pointee<T> : 8;
        template <size_t... C, class R, class... P> constexpr bool has(R (*)(P...)) {
            return std::is_same_v<std::index_sequence<C...>, std::index_sequence<code<R>, code<P>...>>;
        }\n";

    impl<T> Shape for *mut T {
        const CODE: usize = if size_of::<T>() > 1 { 10_000 + size_of::<T>() } else { 8 };
    }
    impl<T> Shape for *const T {
        const CODE: usize = <*mut T>::CODE;
    }
    impl Shape for i32 {}
    impl Shape for u32 {}
    impl Shape for u64 {}
    impl Shape for usize {}
    impl Shape for Option<unsafe extern "C" fn(*mut c_void)> {}

    pub fn signature_claim(name: &str, codes: &[usize]) -> String {
        let codes: Vec<_> = codes.iter().map(usize::to_string).collect();
        format!("has<{}>(&{name})", codes.join(", "))
    }

    pub fn field_claim(name: &str, field: &str, offset: usize, size: usize) -> Option<String> {
        let field = Some(field.trim_start_matches("r#")).filter(|field| !field.starts_with('_'))?;
        Some(format!("offsetof({name}, {field}) == {offset} && sizeof({name}::{field}) == {size}"))
    }

    /// Compiles the claims against the headers, which `CPATH` can lead to.
    pub fn assert_headers_agree(preamble: &str, claims: &[Vec<String>]) {
        let checks = claims
            .concat()
            .into_iter()
            .map(|claim| format!("static_assert({claim}, \"{claim}\");\n"));
        let source =
            format!("#include <utility>\n{SHAPES}{preamble}\n") + &checks.collect::<String>();
        let flags = ["-std=c++17", "-w", "-fsyntax-only", "-xc++", "-"];
        let mut compiler = Command::new("c++").args(flags).stdin(Stdio::piped()).spawn().unwrap();
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        assert!(compiler.wait().unwrap().success());
    }
}
