const KEY = "vgpuctl-theme";

function storedTheme(): string {
  return localStorage.getItem(KEY) ?? "system";
}

export function applyStoredTheme() {
  document.documentElement.dataset.theme = storedTheme();
}

export function ThemeSwitch() {
  const choose = (theme: string) => {
    localStorage.setItem(KEY, theme);
    applyStoredTheme();
  };
  return (
    <select
      class="small"
      aria-label="Theme"
      value={storedTheme()}
      onChange={(event) => choose(event.currentTarget.value)}
    >
      <option value="system">System</option>
      <option value="light">Light</option>
      <option value="dark">Dark</option>
    </select>
  );
}
