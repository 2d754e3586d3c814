//! The library's errors as Python's exceptions.

use fmha::TensorFault;
use pyo3::PyErr;
use pyo3::exceptions::{PyNotImplementedError, PyRuntimeError, PyTypeError, PyValueError};

pub type Result<T> = std::result::Result<T, Error>;

/// An exception that `?` can make from either side's error.
pub struct Error(PyErr);

pub fn invalid(message: impl Into<String>) -> Error {
    Error(PyValueError::new_err(message.into()))
}

pub fn wrong_type(message: String) -> Error {
    Error(PyTypeError::new_err(message))
}

pub fn fault(operand: fmha::Operand, fault: TensorFault) -> Error {
    fmha::Error::Tensor { operand, fault }.into()
}

impl From<fmha::Error> for Error {
    fn from(error: fmha::Error) -> Self {
        use fmha::Error::{Invalid, Limit, Tensor, UnknownDevice, Unsupported};
        let message = error.to_string();
        Self(match error {
            Invalid(_) | Limit { .. } | Tensor { .. } | UnknownDevice { .. } => PyValueError::new_err(message),
            Unsupported { .. } => PyNotImplementedError::new_err(message),
            _ => PyRuntimeError::new_err(message),
        })
    }
}

impl From<PyErr> for Error {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        error.0
    }
}
