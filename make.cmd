@echo off
rem The Makefile's two main targets, for Windows: `.\make run` and `.\make test`.
setlocal
cd /d "%~dp0"
if not defined PYTHON set PYTHON=python
if not defined VENV set VENV=.venv
set BIN=%VENV%\Scripts
if "%~1"=="" goto run
if /i "%~1"=="run" goto run
if /i "%~1"=="test" goto test
echo make: give `run` or `test` 1>&2
exit /b 2

:run
call :install .
if errorlevel 1 exit /b 1
"%BIN%\python" -m gemmsmith bench
exit /b %ERRORLEVEL%

:test
call :install .[dev]
if errorlevel 1 exit /b 1
"%BIN%\python" -m ruff check .
if errorlevel 1 exit /b 1
"%BIN%\python" -m ruff format --check .
if errorlevel 1 exit /b 1
"%BIN%\python" -m mypy
if errorlevel 1 exit /b 1
set OPENBLAS_NUM_THREADS=1
"%BIN%\python" -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal
exit /b %ERRORLEVEL%

:install
if not exist "%BIN%\python.exe" "%PYTHON%" -m venv "%VENV%"
"%BIN%\python" -m pip install --quiet --disable-pip-version-check --editable "%~1"
exit /b %ERRORLEVEL%
