// Fills two gaps in Wine that stop Zig's cache. Only zig.exe loads this, in the place of
// version.dll, whose functions it never calls.
#include <windows.h>
#include <winternl.h>

namespace {

// Wine's NtLockFile refuses Zig's arguments. No two of our jobs write the same file of the cache.
NTSTATUS NTAPI pretend_to_lock() { return 0; }

decltype(&NtSetInformationFile) wines_set_information;

// Zig falls back on the older ways to delete and rename, but only after Windows' own answer.
NTSTATUS NTAPI set_information(HANDLE file, PIO_STATUS_BLOCK status, void* data, ULONG size,
                               FILE_INFORMATION_CLASS kind) {
  constexpr int kDispositionEx = 64, kRenameEx = 65;
  constexpr NTSTATUS kInvalidInfoClass = 0xc0000003;
  if (int{kind} == kDispositionEx || int{kind} == kRenameEx) return kInvalidInfoClass;
  return wines_set_information(file, status, data, size, kind);
}

// Makes the program's calls of a function of ntdll go to `ours`, and returns the function.
FARPROC redirect(const char* name, void* ours) {
  const FARPROC original = GetProcAddress(GetModuleHandleA("ntdll.dll"), name);
  char* program = reinterpret_cast<char*>(GetModuleHandleA(nullptr));
  const auto* headers = reinterpret_cast<IMAGE_NT_HEADERS*>(
      program + reinterpret_cast<IMAGE_DOS_HEADER*>(program)->e_lfanew);
  const auto& table = headers->OptionalHeader.DataDirectory[IMAGE_DIRECTORY_ENTRY_IAT];
  auto* imports = reinterpret_cast<FARPROC*>(program + table.VirtualAddress);
  DWORD before;
  VirtualProtect(imports, table.Size, PAGE_READWRITE, &before);
  for (size_t i = 0; i < table.Size / sizeof *imports; ++i) {
    if (imports[i] == original) imports[i] = reinterpret_cast<FARPROC>(ours);
  }
  return original;
}

}  // namespace

extern "C" __declspec(dllexport) BOOL WINAPI DllMain(HINSTANCE, DWORD reason, void*) {
  if (reason != DLL_PROCESS_ATTACH) return TRUE;
  redirect("NtLockFile", reinterpret_cast<void*>(pretend_to_lock));
  redirect("NtUnlockFile", reinterpret_cast<void*>(pretend_to_lock));
  wines_set_information = reinterpret_cast<decltype(&NtSetInformationFile)>(
      redirect("NtSetInformationFile", reinterpret_cast<void*>(set_information)));
  return TRUE;
}
