//! NCCL's parameter interface. The parameters are the variables that have an effect here, and each
//! one's value is its variable's, or the empty string.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::str::FromStr;
use std::sync::LazyLock;
use std::thread::LocalKey;

use crate::status::{Code, In, NcclResult, Out, bad_argument, entry_points, exports, store_text};
use crate::variables;
use crate::variables::HONOURED;

/// A position in [`HONOURED`], counted from 1.
type Parameter = usize;

fn find(key: In<c_char>) -> NcclResult<Parameter> {
    let key = key.text().ok_or_else(|| bad_argument("the key is null"))?;
    let position = HONOURED.iter().position(|name| *name == key);
    position
        .map(|index| index + 1)
        .ok_or_else(|| bad_argument(format!("{key:?} has no effect here")))
}

fn name_of(parameter: Parameter) -> NcclResult<&'static str> {
    let name = HONOURED.get(parameter.wrapping_sub(1)).copied();
    name.ok_or_else(|| bad_argument("the handle is not from ncclParamBind"))
}

fn text_of(parameter: Parameter) -> NcclResult<String> {
    Ok(variables::text(name_of(parameter)?).unwrap_or_default())
}

fn get_number<T: FromStr>(parameter: Parameter, out: Out<T>) -> NcclResult {
    let name = name_of(parameter)?;
    let text = text_of(parameter)?;
    let no_number =
        |_| bad_argument(format!("{name} is {text:?}, which is no number of that type"));
    out.set(text.trim().parse().map_err(no_number)?)
}

fn get_text(
    parameter: Parameter,
    storage: &'static LocalKey<RefCell<CString>>,
    out: Out<*const c_char>,
) -> NcclResult<usize> {
    let text = text_of(parameter)?;
    out.set(store_text(storage, &text)).map(|_| text.len())
}

macro_rules! number_getters {
    ($($name:ident: $type:ty),+) => {entry_points! {$(
        fn $name(parameter: Parameter, out: Out<$type>) {
            get_number(parameter, out)
        }
    )+}};
}

number_getters! {
    ncclParamGetI8: i8, ncclParamGetI16: i16, ncclParamGetI32: i32, ncclParamGetI64: i64,
    ncclParamGetU8: u8, ncclParamGetU16: u16, ncclParamGetU32: u32, ncclParamGetU64: u64
}

entry_points! {
    fn ncclParamBind(out: Out<Parameter>, key: In<c_char>) {
        out.set(find(key)?)
    }

    fn ncclParamGetStr(parameter: Parameter, out: Out<*const c_char>) {
        thread_local!(static STORAGE: RefCell<CString> = RefCell::default());
        get_text(parameter, &STORAGE, out).map(|_| Code::Success)
    }

    fn ncclParamGetParameter(key: In<c_char>, out: Out<*const c_char>, length: Out<c_int>) {
        thread_local!(static STORAGE: RefCell<CString> = RefCell::default());
        length.set(get_text(find(key)?, &STORAGE, out)? as c_int)
    }

    /// The bytes are those of the text, with its final zero.
    fn ncclParamGet(parameter: Parameter, out: Out<u8>, capacity: c_int, length: Out<c_int>) {
        let text = text_of(parameter)? + "\0";
        length.set(text.len() as c_int)?;
        if text.len() as c_int > capacity {
            return Err(bad_argument(format!("the value needs {} bytes, not {capacity}", text.len())));
        }
        for (index, byte) in text.bytes().enumerate() {
            out.at(index).set(byte)?;
        }
        Ok(Code::Success)
    }

    fn ncclParamGetAllParameterKeys(table: Out<*const usize>, length: Out<c_int>) {
        static KEYS: LazyLock<[usize; HONOURED.len()]> = LazyLock::new(|| {
            HONOURED.map(|name| CString::new(name).unwrap_or_default().into_raw().expose_provenance())
        });
        table.set(KEYS.as_ptr())?;
        length.set(KEYS.len() as c_int)
    }
}

exports! {
    fn ncclParamDumpAll() -> () {
        crate::log::start();
        for name in HONOURED {
            tracing::info!("{name}={:?}", variables::text(name).unwrap_or_default());
        }
    }
}
