// Link each figure to its image file, so that a click or tap opens it at full size.
for (const image of document.querySelectorAll(".bd-article img:not(a img)")) {
  const link = Object.assign(document.createElement("a"), { href: image.src });
  image.replaceWith(link);
  link.append(image);
}
