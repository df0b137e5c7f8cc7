addEventListener("click", async ({ target }) => {
  const link = target.closest("a[href^='#']");
  if (link) document.getElementById(link.hash.slice(1)).open = true;
  const button = target.closest("button.copy");
  if (!button) return;
  const code = button.parentElement.querySelector("pre");
  getSelection().selectAllChildren(code);
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    button.textContent = "Press Ctrl-C";
  }
});
